"""Events on their way to the client. Sending never waits, so a change and its events are one step."""

import asyncio
import logging
import os
from collections import deque
from itertools import count
from typing import Any

from aiohttp import WSCloseCode, WSMsgType, web
from msgspec import json

from omnistage.gateway.server.budget import Claim
from omnistage.gateway.server.errors import error_body
from omnistage.routing.failure import Failure

logger = logging.getLogger(__name__)
ROOM_BYTES = 256 << 10
"""Past this, an answer waits for the client, and so in the end do its stages."""
MAX_BYTES = 32 << 20
"""Past this, the client's events wait."""
STALL_SECONDS = 30

Goodbye = tuple[WSCloseCode, str]


def new_name(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"


def as_failure(error: Exception, id_: str) -> Failure:
    if isinstance(error, Failure):
        return error.with_traceback(None)
    logger.error("request %s failed in the gateway", id_, exc_info=error)
    return Failure(500, f"the gateway failed; its log has request {id_}")


class Outbox:
    def __init__(self, claim: Claim, has_plain_errors: bool = False) -> None:
        """With `has_plain_errors`, an error's message is a field of the event too."""
        self._has_plain_errors = has_plain_errors
        self._claim: Claim | None = claim
        self._queue: deque[tuple[bytes, WSMsgType]] = deque()
        self._bytes = 0
        self._numbers, self._prefix = count(), new_name("event")[:18]
        self._filled, self._moved = asyncio.Event(), asyncio.Event()

    def send(self, type_: str, **fields: Any) -> None:
        id_ = f"{self._prefix}{next(self._numbers):06}"
        self.pass_on(json.encode({"type": type_, "event_id": id_, **fields}))

    def pass_on(self, event: bytes, is_binary: bool = False) -> None:
        self._queue.append((event, WSMsgType.BINARY if is_binary else WSMsgType.TEXT))
        self._count(len(event))
        self._filled.set()

    def send_error(self, failure: Failure, cause: str | None = None) -> None:
        error = error_body(failure)["error"] | {"event_id": cause}
        self.send("error", error=error, **({"message": error["message"]} if self._has_plain_errors else {}))

    async def below(self, size: int) -> None:
        while self._bytes > size:
            self._moved.clear()
            await self._moved.wait()

    async def write_to(self, socket: "web.WebSocketResponse[Any]") -> None:
        """Raises TimeoutError if the client stops reading."""
        while True:
            await self._filled.wait()
            while self._queue:
                async with asyncio.timeout(STALL_SECONDS):
                    await socket.send_frame(*self._queue[0])
                self._count(-len(self._queue.popleft()[0]))
                self._moved.set()
            self._filled.clear()

    def close(self) -> None:
        self._count(-self._bytes)
        self._queue.clear()
        self._claim = None

    def _count(self, size: int) -> None:
        if self._claim:
            self._bytes += size
            self._claim.hold(size)
