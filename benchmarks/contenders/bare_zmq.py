"""The floor: PUSH and PULL on uvloop, packing what is ready. No routing, credit, replay or failover."""

import asyncio
import itertools
import multiprocessing
from collections.abc import AsyncIterator, Callable
from typing import Any

import uvloop
import zmq
from msgspec import msgpack

from benchmarks import load

FIRST_PORT = 7100  # the benchmarks have a network namespace of their own


class Hop:
    def __init__(self, place: int, on_item: Callable[[int, Any], None]) -> None:
        self._context: zmq.Context[Any] = zmq.Context()
        self._pull, self._push = self._context.socket(zmq.PULL), self._context.socket(zmq.PUSH)
        self._pull.bind(f"tcp://127.0.0.1:{FIRST_PORT + place}")
        self._push.sndhwm = self._push.linger = 0
        self._push.connect(f"tcp://127.0.0.1:{FIRST_PORT + (place + 1) % 4}")
        self._on_item = on_item
        self._ready: list[tuple[int, Any]] = []
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._pull.fileno(), self._read)
        self._loop.call_soon(self._read)

    def send(self, stream: int, text: str | None) -> None:
        if not self._ready:
            self._loop.call_soon(self._flush)
        self._ready.append((stream, text))

    def _flush(self) -> None:
        self._push.send(msgpack.encode(self._ready))
        self._ready = []

    def _read(self) -> None:
        while self._pull.get(zmq.EVENTS):
            for stream, text in msgpack.decode(self._pull.recv()):
                self._on_item(stream, text)


async def _stage(place: int) -> None:
    async def generate(stream: int, order: str) -> None:
        async for text in load.source(order):
            hop.send(stream, text)
        hop.send(stream, None)

    def start(stream: int, order: str) -> None:
        tasks.create_task(generate(stream, order))

    async with asyncio.TaskGroup() as tasks:
        hop: Hop = Hop(place, start if place == 1 else lambda stream, text: hop.send(stream, text))
        await asyncio.Event().wait()


def stage(place: int) -> None:
    uvloop.run(_stage(place))


async def main() -> None:
    queues: dict[int, asyncio.Queue[str | None]] = {}
    hop, numbers = Hop(0, lambda stream, text: queues[stream].put_nowait(text)), itertools.count()

    async def stream(order: str) -> AsyncIterator[str]:
        number = next(numbers)
        queue: asyncio.Queue[str | None] = asyncio.Queue()
        queues[number] = queue
        hop.send(number, order)
        while (text := await queue.get()) is not None:
            yield text
        del queues[number]

    await anext(stream("1 0"))
    await load.measure(stream)


if __name__ == "__main__":
    for place in (1, 2, 3):
        multiprocessing.Process(target=stage, args=(place,), daemon=True).start()
    uvloop.run(main())
