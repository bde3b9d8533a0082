"""The socket on which a worker and the connectors in vLLM's processes pass each other bytes."""

import asyncio
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from omnistage.engines.vllm.disaggregation.handshake import (
    BLOCK_RANGE,
    LENGTH,
    Handshake,
    open_socket,
    receive_into,
    widen,
)

HANDSHAKE_SECONDS = 60


class Line:
    """A thread of its own moves the bytes, so that the loop goes on sending other requests' tokens."""

    handshake: Handshake

    def __init__(self, line: socket.socket) -> None:
        self._socket, self._thread = line, ThreadPoolExecutor(1, "line")
        line.setblocking(True)
        widen(line)

    async def receive(self, *shape: int) -> NDArray[np.uint8]:
        array = np.empty(shape, np.uint8)
        filling = self._thread.submit(receive_into, self._socket, array.reshape(-1).data)
        if await asyncio.wrap_future(filling) < array.size:
            raise ConnectionError("vLLM's connector hung up early; its log says why")
        return array

    async def fetch_blocks(self, start: int, stop: int) -> NDArray[np.uint8]:
        await self.send(np.frombuffer(BLOCK_RANGE.pack(start, stop), np.uint8))
        return await self.receive(stop - start, self.handshake.shape[1])

    async def send(self, array: NDArray[Any]) -> None:
        await asyncio.wrap_future(self._thread.submit(self._socket.sendall, array.reshape(-1).data))

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # which ends the call that the thread is in
        self._thread.submit(self._socket.close)
        self._thread.shutdown(wait=False)


class Calls:
    """The lines that are opened for one request."""

    def __init__(self) -> None:
        self.transfer_id = secrets.token_hex(16)
        self.lines: list[Line] = []
        self.changed = asyncio.Event()
        self._over = False

    def expect_no_more(self) -> None:
        self._over = True
        self.changed.set()

    async def first(self, count: int) -> list[Line]:
        """In the order of their ranks, or none if no more are expected."""
        while len(self.lines) < count:
            if self._over:
                return []
            self.changed.clear()
            await self.changed.wait()
        return sorted(self.lines[:count], key=lambda line: line.handshake.rank)


class IpcServer:
    def __init__(self, address: str | None = None) -> None:
        """With an `address`, other nodes can call. Without a request's `transfer_id` they get nothing."""
        self._folder = tempfile.mkdtemp(prefix="omnistage-")  # which only this user can enter
        self.path = address or f"{self._folder}/ipc"
        self._socket, name = open_socket(self.path)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.setblocking(False)
        self._socket.bind(name)
        self._socket.listen(socket.SOMAXCONN)
        self._expected: dict[str, Calls] = {}
        self._greeters: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket, self._accept)

    @contextmanager
    def expect(self) -> Iterator[Calls]:
        """Leaving hangs up on every rank, now or when it calls. That is how an abort frees the blocks."""
        calls = Calls()
        self._expected[calls.transfer_id] = calls
        try:
            yield calls
        finally:
            del self._expected[calls.transfer_id]
            for line in calls.lines:
                line.close()

    def close(self) -> None:
        for greeter in self._greeters:
            greeter.cancel()
        self._loop.remove_reader(self._socket)
        self._socket.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _accept(self) -> None:
        try:
            line, _ = self._socket.accept()
        except (BlockingIOError, ConnectionError):
            return
        self._greeters.add(greeter := self._loop.create_task(self._greet(Line(line))))
        greeter.add_done_callback(self._greeters.discard)

    async def _greet(self, line: Line) -> None:
        calls = None
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                length = await line.receive(LENGTH.size)
                text = await line.receive(*LENGTH.unpack(length.data))
            line.handshake = msgspec.json.decode(text.data, type=Handshake)
            if calls := self._expected.get(line.handshake.transfer_id):
                calls.lines.append(line)
                calls.changed.set()
        except (OSError, msgspec.DecodeError):
            pass  # The request that waits for this line times out.
        finally:
            if calls is None:
                line.close()
