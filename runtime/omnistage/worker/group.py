"""What makes one replica of several pods: a connection from each follower to its leader.

A follower says who it is, and once all have, the leader says which ports their engines meet on. Then the
leader sends its state, and a follower only that it is leaving. Whoever loses a connection exits, which
closes its others. So the pods always start again together.
"""

import asyncio
import hmac
import logging
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import DecodeError, Struct, json

from omnistage.engines.context import GroupPorts, Node
from omnistage.lifetime import Lifetime
from omnistage.spec.exits import GroupBroken
from omnistage.transport.addresses import split_address
from omnistage.transport.ports import reserve_port

logger = logging.getLogger(__name__)

SILENT_SECONDS = 15
"""After which a pod is taken for lost. Its kernel answers for it, however busy it is."""
_HELLO_SECONDS = 10
_RETRY_SECONDS = 0.5
_LINE_BYTES = 4096


class _Hello(Struct):
    token: str
    rank: int


class GroupLeader:
    def __init__(self, nodes: int, token: str, host: str, port: int, lifetime: Lifetime) -> None:
        self._nodes, self._token, self._address, self._lifetime = nodes, token, (host, port), lifetime
        self._followers: dict[int, asyncio.StreamWriter] = {}
        self._complete = asyncio.Event()
        self._lost = asyncio.Future[int]()
        self._leaving: int | None = None
        self._state = ""

    @property
    def activity(self) -> str:
        missing = [str(rank) for rank in range(1, self._nodes) if rank not in self._followers]
        return f"waiting for node {', '.join(missing)}" if missing else ""

    async def gather(self) -> Node:
        """Before any engine starts, since an engine would not wait for a node that is yet to be made."""
        host = self._address[0]
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listening = socket.create_server(self._address, family=family, dualstack_ipv6=host == "::")
        server = await asyncio.start_server(self._serve, sock=listening, limit=_LINE_BYTES)
        logger.info("%s", self.activity)
        try:
            await self._complete.wait()
        finally:
            server.close()
        address = _own_address(self._followers[1])
        ports = GroupPorts(*(reserve_port(address) for _ in GroupPorts._fields))
        self._send(json.encode(ports))
        return Node(0, self._nodes, address, address, ports, self._token)

    def tell(self, state: str) -> None:
        if self._complete.is_set() and state != self._state and state != "loading":
            self._state = state
            self._send(state.encode())

    async def while_whole(self, work: Coroutine[Any, Any, None]) -> None:
        """Raises `GroupBroken`, once `work` has been cancelled or has drained."""
        working = asyncio.create_task(work)
        endings: list[asyncio.Future[Any]] = [working, self._lost]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            working.cancel()
            await asyncio.wait([working])
            raise GroupBroken(f"node {self._lost.result()} of this replica was lost, so all start again")
        working.result()
        if self._leaving and not self._lifetime.is_signalled:
            raise GroupBroken(f"node {self._leaving} of this replica was told to stop, so all start again")

    def _send(self, line: bytes) -> None:
        for writer in self._followers.values():
            if not writer.is_closing():
                writer.write(line + b"\n")

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            if rank := await self._admit(reader, writer):
                await self._watch(rank, reader, writer)
        finally:
            writer.close()

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> int | None:
        try:
            async with asyncio.timeout(_HELLO_SECONDS):
                hello = json.decode(await reader.readline(), type=_Hello)
        except (OSError, ValueError, DecodeError):
            return None
        is_ours = hmac.compare_digest(hello.token.encode(), self._token.encode())
        if not is_ours or not 0 < hello.rank < self._nodes or self._complete.is_set():
            logger.warning("%s is no missing node of this replica", writer.get_extra_info("peername"))
            return None
        _keep_alive(writer)
        if earlier := self._followers.get(hello.rank):
            earlier.close()
        self._followers[hello.rank] = writer
        if len(self._followers) == self._nodes - 1:
            self._complete.set()
        return hello.rank

    async def _watch(self, rank: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while await _next_line(reader):
            logger.info("node %d is leaving, so this replica drains", rank)
            self._leaving = rank
            self._lifetime.stopping.set()
        if self._followers.get(rank) is not writer:
            return
        if not self._complete.is_set():
            del self._followers[rank]
        elif not self._lost.done():
            self._lost.set_result(rank)


class GroupFollower:
    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter

    def __init__(self, nodes: int, rank: int, token: str, leader_file: Path) -> None:
        """The file holds the leader's address, once it has one."""
        if not 0 < rank < nodes:
            raise ValueError(f"--node-rank is {rank}, but the stage has `nodes: {nodes}`")
        self._nodes, self.rank, self._token, self._leader_file = nodes, rank, token, leader_file

    async def join(self) -> Node:
        logger.info("waiting for the other nodes")
        reported = ""
        while True:
            try:
                return await self._dial()
            except (OSError, ValueError, DecodeError) as error:
                if reported != (reported := str(error) or type(error).__name__):
                    logger.info("cannot join the leader yet: %s", reported)
            await asyncio.sleep(_RETRY_SECONDS)

    async def follow(self, on_state: Callable[[str], None]) -> None:
        """Returns when the leader is gone."""
        while line := await _next_line(self._reader):
            on_state(line.decode().strip())

    def leave(self) -> None:
        if not self._writer.is_closing():
            self._writer.write(b"leaving\n")

    async def _dial(self) -> Node:
        if not (address := self._leader_file.read_text().strip()):
            raise ConnectionError("it has no address")
        host, port = split_address(address)
        async with asyncio.timeout(_HELLO_SECONDS):
            self._reader, self._writer = await asyncio.open_connection(host, port, limit=_LINE_BYTES)
        try:
            _keep_alive(self._writer)
            self._writer.write(json.encode(_Hello(self._token, self.rank)) + b"\n")
            if not (line := await self._reader.readline()):
                raise ConnectionError(f"{address} hung up; its log says why")
            ports = json.decode(line, type=GroupPorts)
        except BaseException:
            self._writer.close()
            raise
        return Node(self.rank, self._nodes, _own_address(self._writer), host, ports, self._token)


async def _next_line(reader: asyncio.StreamReader) -> bytes:
    with suppress(OSError, ValueError):
        return await reader.readline()
    return b""


def _own_address(writer: asyncio.StreamWriter) -> str:
    return str(writer.get_extra_info("sockname")[0]).removeprefix("::ffff:")


def _keep_alive(writer: asyncio.StreamWriter) -> None:
    line = writer.get_extra_info("socket")
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("KEEPIDLE", 3), ("KEEPINTVL", 1), ("USER_TIMEOUT", SILENT_SECONDS * 1000)):
        if option := getattr(socket, f"TCP_{name}", None):  # Linux has all three
            line.setsockopt(socket.IPPROTO_TCP, option, value)
