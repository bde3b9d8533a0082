"""A completion's choices. Each is a run of its own, so they spread over replicas and fail over alone."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import replace
from typing import Any

from aiohttp import web
from msgspec import json

from omnistage.gateway.openai.fields import Generation
from omnistage.gateway.openai.routed_experts import ask_for_routed_experts
from omnistage.gateway.pipeline import PIPELINE, PipelineRequest
from omnistage.gateway.reading import Reading
from omnistage.gateway.server.budget import CLAIM
from omnistage.gateway.server.replies import (
    DONE,
    EVENT_STREAM,
    Piece,
    answer_reply,
    event,
    stream_reply,
    usage_of,
)
from omnistage.gateway.server.tasks import all_of
from omnistage.transport.messages import End

Head = dict[str, Any]
"""The fields that a completion, and each of its events, begins with."""


class Choice:
    def __init__(self, body: Generation, head: Head, index: int, reading: Reading) -> None:
        self.head, self.index, self.reading, self.run = head, index, reading, reading.run
        self.beside: dict[str, Any] = {}
        """What a whole completion has besides its choices."""
        self.counts = bool(body.stream_options and body.stream_options.continuous_usage_stats)
        self.shows_ids = body.return_token_ids
        self._tokens = 0

    async def whole(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def greeting(self) -> list[Piece]:
        """The events that need nothing from the stages."""
        raise NotImplementedError

    def events(self, lead: list[Piece], tail: Callable[[], bytes]) -> AsyncGenerator[list[Piece], None]:
        """The lead goes out in one write with the first event, and the tail with the last."""
        raise NotImplementedError

    def opening(self, head: Head) -> bytes:
        """An event up to the choice's own fields. It is made once, since every token needs it."""
        return b'data: %b,"choices":[{"index":%d,' % (json.encode(head)[:-1], self.index)

    def closing(self, logprobs: Any, tokens: Sequence[int]) -> bytes:
        """The rest of an event that carries tokens. The prompt's are known only at the end."""
        self._tokens += len(tokens)
        usage = b',"usage":{"completion_tokens":%d}' % self._tokens if self.counts else b""
        ids = b',"token_ids":%b' % json.encode(tokens) if self.shows_ids else b""
        return b',"logprobs":%b%b,"finish_reason":null}]%b}\n\n' % (json.encode(logprobs), ids, usage)


async def complete(
    request: web.Request,
    body: Generation,
    head: Head,
    prompts: Sequence[PipelineRequest],
    choice_for: Callable[[int, Reading], Choice],
) -> web.StreamResponse:
    """Makes `n` choices for each prompt."""
    pipeline = request.app[PIPELINE]
    for prompt in prompts:
        ask_for_routed_experts(prompt, body)
    asks = [ask for ask in prompts for _ in range(body.n)]
    if len(asks) > 1:
        asks = [_numbered(ask, index, index % body.n) for index, ask in enumerate(asks)]
    async with pipeline.runs(asks, request[CLAIM]) as readings:
        choices = [choice_for(index, reading) for index, reading in enumerate(readings)]
        if not body.stream:
            wholes = await all_of([choice.whole() for choice in choices])
            listed = [each for whole in wholes for each in whole]
            usage = _usage(choices, body.n)
            return answer_reply(head | {"choices": listed, "usage": usage} | choices[0].beside)

        def tail() -> bytes:
            if body.stream_options and body.stream_options.include_usage:
                return event(head | {"choices": [], "usage": _usage(choices, body.n)}) + DONE
            return DONE

        # OpenAI's clients must meet the choices in order, whichever of them is the first to say something.
        lead = [piece for choice in choices for piece in choice.greeting()]
        events = choices[0].events(lead, tail) if len(choices) == 1 else _interleaved(choices, lead, tail)
        return await stream_reply(request, EVENT_STREAM, events)


def _numbered(ask: PipelineRequest, index: int, sample: int) -> PipelineRequest:
    """With one seed, a prompt's choices would all be the same."""
    settings = {
        role: {**given, "seed": following_seed(given["seed"], sample)} if "seed" in given else given
        for role, given in ask.settings.items()
    }
    return replace(ask, id=f"{ask.id}-{index}", settings=settings)


def following_seed(seed: int, steps: int) -> int:
    return (seed + steps + 2**63) % 2**64 - 2**63


def _usage(choices: Sequence[Choice], n: int) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    counts = {
        f"{choice.index} {stage}": (0, tokens[1], 0) if choice.index % n else tokens
        for choice in choices
        for stage, tokens in choice.run.answer.end.usage.items()
    }
    return usage_of(End(usage=counts))


async def _interleaved(
    choices: Sequence[Choice], lead: list[Piece], tail: Callable[[], bytes]
) -> AsyncGenerator[list[Piece], None]:
    ready: asyncio.Queue[tuple[AsyncGenerator[list[Piece], None], asyncio.Future[Any]]] = asyncio.Queue()
    reading: set[asyncio.Future[Any]] = set()

    def read_on(stream: AsyncGenerator[list[Piece], None]) -> None:
        reading.add(task := asyncio.ensure_future(anext(stream, None)))
        task.add_done_callback(lambda task: ready.put_nowait((stream, task)))

    try:
        for choice in choices:
            read_on(choice.events([], bytes))
        while reading:
            done = [await ready.get(), *(ready.get_nowait() for _ in range(ready.qsize()))]
            reading.difference_update(task for _, task in done)
            outcomes = [task.exception() for _, task in done]
            if failure := next(filter(None, outcomes), None):
                raise failure
            if parts := [piece for _, task in done for piece in task.result() or ()]:
                parts[:0], lead = lead, []
                yield parts
            for stream, task in done:  # only now, since a choice's last batch is counted until it reads on
                if task.result() is not None:
                    task.result().clear()
                    read_on(stream)
        yield [tail()]
    finally:
        for task in reading:
            task.cancel()
        await asyncio.gather(*reading, return_exceptions=True)
