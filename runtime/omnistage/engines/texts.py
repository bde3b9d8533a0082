"""An input as whole texts, to embed."""

from collections import defaultdict
from collections.abc import AsyncIterable, AsyncIterator

from omnistage.chunks import Chunk, Text
from omnistage.engine import RequestError
from omnistage.spec.base import REQUEST

_MOST_CHARACTERS = 8 << 20


async def texts_in(chunks: AsyncIterable[Chunk]) -> AsyncIterator[str | list[int]]:
    """Each part of a request, which may be token ids. Then all that each stage wrote."""
    streams: defaultdict[str, list[str]] = defaultdict(list)
    characters = 0
    async for chunk in chunks:
        if isinstance(chunk, Text) and chunk.source == REQUEST:
            yield chunk.text or list(chunk.token_ids)
        elif isinstance(chunk, Text) and chunk.text:
            if (characters := characters + len(chunk.text)) > _MOST_CHARACTERS:
                raise RequestError("the input is too long", param="input", code="context_length_exceeded")
            streams[chunk.source].append(chunk.text)
    for pieces in streams.values():
        yield "".join(pieces)
