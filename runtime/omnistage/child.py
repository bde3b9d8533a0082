"""A supervised worker or gateway, with all that it starts. `lifetime.py` is its end of the line."""

import asyncio
import json
import os
import signal
import socket
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from time import monotonic
from typing import Any

LOOPBACK = "127.0.0.1"
_LINE_BYTES = 1 << 16


class Child:
    def __init__(
        self,
        arguments: Sequence[str],
        environment: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
        *,
        name: str = "",
        stage: str = "",
        is_follower: bool = False,
    ) -> None:
        self.name, self.stage, self.is_follower = name, stage, is_follower
        self.status: dict[str, Any] = {"state": "starting"}
        self.since = monotonic()
        self.has_served = self.is_terminated = False
        self.tail: deque[str] = deque(maxlen=40)
        self.arguments, self.environment, self._descriptors = arguments, environment, descriptors
        self._process: asyncio.subprocess.Process | None = None
        self._writer: asyncio.StreamWriter | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    async def run(self, on_status: Callable[[], None], on_line: Callable[[str], None] | None = None) -> int:
        """Returns its exit status, once its process group is gone. With no `on_line` it shares our output."""
        ours, theirs = socket.socketpair()
        output, input_ = socket.socketpair()  # not a pipe of asyncio's, whose `wait` waits for grandchildren
        with theirs, input_:
            self._process = process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "omnistage"),
                *(*self.arguments, f"--supervisor={theirs.fileno()}"),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=input_.fileno() if on_line else None,
                stderr=input_.fileno() if on_line else None,
                env=self.environment,
                pass_fds=(theirs.fileno(), *self._descriptors),
                start_new_session=True,  # so that Ctrl-C reaches us alone, and the group can be ended whole
            )
        if self.is_terminated:
            self.terminate()
        self.status, self.since = {"state": "starting"}, monotonic()
        self.tail.clear()
        statuses, self._writer = await asyncio.open_unix_connection(sock=ours)
        lines, unused = await asyncio.open_unix_connection(sock=output, limit=_LINE_BYTES)
        readers = [asyncio.create_task(self._read_statuses(statuses, on_status))]
        if on_line:
            readers.append(asyncio.create_task(self._read_lines(lines, on_line)))
        on_status()
        try:
            return await process.wait()
        finally:
            self.kill()
            self._process = None
            await asyncio.wait(readers, timeout=1)
            for reader in readers:
                reader.cancel()
            self._writer.close()
            unused.close()
            self._writer = None
            self.status, self.since = {"state": "exited"}, monotonic()

    def tell(self, event: Mapping[str, Any]) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(json.dumps(event).encode() + b"\n")

    def terminate(self) -> None:
        """It also reaches a process that is still being started."""
        self.is_terminated = True
        if self._process:
            with suppress(ProcessLookupError):
                self._process.terminate()

    def kill(self) -> None:
        if self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def _read_statuses(self, reader: asyncio.StreamReader, on_status: Callable[[], None]) -> None:
        with suppress(ConnectionError, ValueError):
            async for line in reader:
                status = json.loads(line)
                if status["state"] != self.status["state"]:
                    self.since = monotonic()
                self.status = status
                self.has_served |= status["state"] == "ready"
                on_status()

    async def _read_lines(self, reader: asyncio.StreamReader, on_line: Callable[[str], None]) -> None:
        rest = b""
        while block := await reader.read(_LINE_BYTES):
            *lines, rest = (rest + block).replace(b"\r", b"\n").split(b"\n")
            if len(rest) > _LINE_BYTES:
                lines, rest = [*lines, rest], b""
            for line in filter(None, (line.decode(errors="replace").rstrip() for line in lines)):
                self.tail.append(line)
                on_line(line)


def probe(address: str, path: str, seconds: float = 4) -> tuple[bool, str | None]:
    """Whether the process is well, and its state: None if it gives no answer."""
    connection = HTTPConnection(address, timeout=seconds)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status == 200, json.load(response).get("state")
    except (OSError, HTTPException, ValueError):
        return False, None
    finally:
        connection.close()
