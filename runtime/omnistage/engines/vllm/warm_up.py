"""A first request, so that no client pays for what the engine does only once."""

import logging
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from omnistage.chunks import Chunk, Text
from omnistage.engine import Request, RequestError
from omnistage.spec.base import REQUEST

logger = logging.getLogger(__name__)

WARM_UP = "warm-up"


class OneChunk:
    def __init__(self, chunk: Chunk) -> None:
        self._chunk = chunk

    def __iter__(self) -> Iterator[Chunk]:
        yield self._chunk

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        yield self._chunk


async def warm_up(generate: Callable[[Request], AsyncIterator[Chunk]]) -> None:
    async def run(**params: Any) -> None:
        hello = OneChunk(Text("Hello", source=REQUEST))
        async for _ in generate(Request(id=WARM_UP, input=hello, params={"max_tokens": 2, **params})):
            pass

    try:
        await run()
    except RequestError as error:
        logger.warning(
            "this model serves raw prompts only; to chat, name an instruction-tuned one or set the "
            "`chat-template` flag (%s)",
            error,
        )
        await run(prompt="Hello")
