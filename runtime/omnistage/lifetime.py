"""When a worker or a gateway stops, and its line to `omnistage up` if that is who started it."""

import asyncio
import json
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

_ORPHAN_SECONDS = 5


class Lifetime:
    def __init__(self, supervisor: int | None = None) -> None:
        """`supervisor` is the descriptor of a socket that carries a line of JSON at a time, both ways."""
        self.stopping = asyncio.Event()
        self.is_signalled = False
        self._hurrying = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._socket = None if supervisor is None else socket.socket(fileno=supervisor)
        self._orphaned = False
        self._reported: Mapping[str, Any] = {}
        self._on_event: Callable[[Any], None] = lambda event: None
        self._loop.add_signal_handler(signal.SIGTERM, self._stop)
        self._loop.add_signal_handler(signal.SIGINT, self._stop)
        if self._socket:
            self._socket.set_inheritable(False)
            threading.Thread(
                target=self._listen, args=(self._socket,), name="supervisor", daemon=True
            ).start()

    def report(self, status: Mapping[str, Any]) -> None:
        if self._socket and status != self._reported:
            self._reported = status
            with suppress(OSError):  # the supervisor is gone, which `_listen` deals with
                self._socket.sendall(json.dumps(status).encode() + b"\n")

    def follow(self, on_event: Callable[[Any], None]) -> None:
        """Call it before the first `await`."""
        self._on_event = on_event

    async def unless_stopped(self, work: Coroutine[Any, Any, None]) -> bool:
        return await _race(work, self.stopping, None)

    async def drain(self, work: Coroutine[Any, Any, None], seconds: float) -> bool:
        """False if the time ran out, or a second signal came."""
        return await _race(work, self._hurrying, seconds)

    def end_if_orphaned(self) -> None:
        """With the supervisor gone, nobody else would end what the engine started. We lead their group."""
        if self._orphaned and os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)

    def _stop(self) -> None:
        (self._hurrying if self.is_signalled else self.stopping).set()
        self.is_signalled = True

    def _listen(self, supervisor: socket.socket) -> None:
        with suppress(OSError, RuntimeError):
            for line in supervisor.makefile("rb"):
                self._loop.call_soon_threadsafe(lambda event: self._on_event(event), json.loads(line))
        self._orphaned = True
        with suppress(RuntimeError):  # the loop has closed already
            self._loop.call_soon_threadsafe(self.stopping.set)
            self._loop.call_soon_threadsafe(self._hurrying.set)
        time.sleep(_ORPHAN_SECONDS)
        self.end_if_orphaned()


async def _race(work: Coroutine[Any, Any, None], event: asyncio.Event, seconds: float | None) -> bool:
    task, signalled = asyncio.create_task(work), asyncio.create_task(event.wait())
    try:
        await asyncio.wait([task, signalled], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            task.result()
        return task.done()
    finally:
        task.cancel()
        signalled.cancel()
