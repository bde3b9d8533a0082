"""One request's calls of a model's stages. Each call is an input of the next, so payloads go pod to pod."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from omnistage.chunks import Data, Tensors
from omnistage.engine import Call, Request
from omnistage.engines.vllm_omni import messages

Deliver = Callable[[int, list[bytearray]], None]
"""Takes a stage id and one of that stage's outputs."""
_READ_AHEAD = 64


class MemberCalls:
    def __init__(
        self, request: Request, omni_request_id: str, stages: Sequence[str], deliver: Deliver
    ) -> None:
        """A stage takes no slot until it has an order or a payload. The calls end with `serve`."""
        self._deliver = deliver
        self._orders = [asyncio.Queue[Tensors | None]() for _ in stages]
        self._calls: list[Call] = []
        self._has_room, self._held = asyncio.Event(), asyncio.Semaphore(0)
        named = replace(request, id=f"{request.id}/{omni_request_id}")
        for stage, orders in zip(stages, self._orders, strict=True):
            call = named.call(stage, _until_none(orders), *self._calls[-1:], messages=(), wanted=[Data.kind])
            self._calls.append(call)

    def post(self, stage_id: int, order: Tensors) -> None:
        self._orders[stage_id].put_nowait(order)

    async def hold(self) -> None:
        """Returns once each stage has a slot, which it keeps until the calls end."""
        for orders in self._orders:
            orders.put_nowait(messages.order("hold", [b"1"]))
        for _ in self._orders:
            await self._held.acquire()

    async def serve(self, answer: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        """Yields the orchestrator's answer, or a call's failure, of which the orchestrator knows nothing."""
        chunks: asyncio.Queue[Any] = asyncio.Queue(_READ_AHEAD)
        failures: list[BaseException] = []

        async def read_answer() -> None:
            async with aclosing(answer):
                async for chunk in answer:
                    if chunks.full():  # or the orchestrator's own queues would grow for a slow client
                        self._has_room.clear()
                    await chunks.put(chunk)
                    self._has_room.set()

        def on_done(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                failures.append(error)
                answering.cancel()
            if answering.done() and chunks.empty():
                chunks.put_nowait(None)

        self._has_room.set()
        answering = asyncio.create_task(read_answer())
        tasks = [answering, *(asyncio.create_task(self._read(place)) for place in range(len(self._calls)))]
        for task in tasks:
            task.add_done_callback(on_done)
        try:
            while not (answering.done() and chunks.empty()):
                if (chunk := await chunks.get()) is not None:
                    yield chunk
            if answering.cancelled() and failures:
                raise failures[0]
            answering.result()
        finally:
            for task in tasks:
                task.cancel()
            for call in reversed(self._calls):
                call.cancel()

    async def _read(self, stage_id: int) -> None:
        async for chunk in self._calls[stage_id]:
            if frames := messages.read_output(chunk):
                self._deliver(stage_id, frames)
            else:
                self._held.release()
            await self._has_room.wait()
        if stage_id:  # the stage before may be waiting in case its engine has another payload
            self._orders[stage_id - 1].put_nowait(None)


async def _until_none(orders: asyncio.Queue[Tensors | None]) -> AsyncIterator[Tensors]:
    while (order := await orders.get()) is not None:
        yield order
