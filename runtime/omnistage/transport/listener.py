"""The end of a link that is connected to."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import zmq
from msgspec import msgpack

from omnistage.transport.addresses import join_address, split_address
from omnistage.transport.credentials import Credentials
from omnistage.transport.lanes import BULK, CONTROL, LANES, SILENCE_MS
from omnistage.transport.link import Link, encode
from omnistage.transport.messages import PROTOCOL_VERSION, Buffer, Bye, Hello, Welcome
from omnistage.transport.sockets import Frames, Socket

# ZMQ says that some connection ended, not whose, and forgets its identity a moment later.
_ROLL_CALL_DELAYS = (0.005, 0.05, 0.25, 1.0, 5.0)
_hello = msgpack.Decoder(tuple[Hello])


class Listener:
    def __init__(
        self, credentials: Credentials, stage: str, revision: str, new_link: Callable[[], Link]
    ) -> None:
        self._credentials, self._stage, self._revision = credentials, stage, revision
        self._new_link = new_link
        self._context: zmq.Context[Any] = zmq.Context()
        self.socket = Socket(self._context, zmq.ROUTER, self._on_frames)
        self.callers: dict[bytes, _Caller] = {}
        self._roll_call: asyncio.TimerHandle | None = None
        self._round = 0
        self.socket.raw.router_mandatory = True
        self.socket.raw.handshake_ivl = SILENCE_MS
        self.socket.raw.backlog = 1024
        credentials.demand(self.socket.raw)
        self.socket.watch(zmq.EVENT_DISCONNECTED, self._on_disconnect)

    def bind(self, host: str, port: int) -> int:
        """Port 0 takes a free one. The host `::` serves both IP versions."""
        self.socket.raw.ipv6 = ":" in host
        self.socket.raw.bind(f"tcp://{join_address(host, port)}")
        self.socket.look()
        return split_address(self.socket.raw.getsockopt_string(zmq.LAST_ENDPOINT))[1]

    def close(self) -> None:
        if self._roll_call:
            self._roll_call.cancel()
        for caller in list(self.callers.values()):
            caller.link.close("the worker is stopping")
        self.socket.close(linger_ms=200)
        self._context.term()

    def _on_frames(self, frames: Frames) -> None:
        identity = frames[0].bytes
        name, lane = identity[:-1], identity[-1:]
        caller = self.callers.get(name)
        if caller and lane in caller.lanes:
            if len(caller.lanes) == len(LANES):
                caller.link.receive(frames[1].buffer, [frame.buffer for frame in frames[2:]])
            return
        try:
            (hello,) = _hello.decode(frames[1].buffer)
        except ValueError:
            self.socket.send(identity, encode([Bye("the link is closed")]))
            return
        if lane not in LANES or hello.version != PROTOCOL_VERSION:
            reason = (
                f"stage {self._stage!r} speaks protocol {PROTOCOL_VERSION}, not {hello.version}: "
                "build its image on the same omnistage release as the rest of the pipeline"
            )
            self.socket.send(identity, encode([Bye(reason)]))
            return
        if caller is None:
            caller = self.callers[name] = _Caller(self, name, self._new_link())
            caller.link.name = hello.name
        caller.lanes.add(lane)
        if len(caller.lanes) == len(LANES):
            proof = self._credentials.proof(hello.nonce)
            caller.transmit(encode([Welcome(PROTOCOL_VERSION, self._stage, self._revision, proof)]))
            caller.link.open()

    def _on_disconnect(self, event: int) -> None:
        if self._roll_call and self._round == 0:
            return
        if self._roll_call:
            self._roll_call.cancel()
        self._schedule(0)

    def _schedule(self, round_: int) -> None:
        self._round, self._roll_call = round_, None
        if round_ < len(_ROLL_CALL_DELAYS):
            loop = asyncio.get_running_loop()
            self._roll_call = loop.call_later(_ROLL_CALL_DELAYS[round_], self._call_roll)

    def _call_roll(self) -> None:
        for name, caller in list(self.callers.items()):
            if not all(self.socket.send(name + lane, b"") for lane in caller.lanes):
                caller.link.close("the connection was lost")
        self._schedule(self._round + 1)


class _Caller:
    def __init__(self, listener: Listener, name: bytes, link: Link) -> None:
        self.link = link
        self.lanes: set[bytes] = set()
        self._listener, self._name = listener, name
        self._control, self._bulk = name + CONTROL, name + BULK
        link.connect(self)

    def transmit(self, frame: bytes) -> None:
        if not self._listener.socket.send(self._control, frame):
            self.link.close("the connection was lost")

    def transmit_bulk(self, frame: bytes, buffers: Sequence[Buffer]) -> None:
        self._listener.socket.send(self._bulk, frame, buffers=buffers)  # if it is lost, a roll call follows

    def hang_up(self, reason: str) -> None:
        del self._listener.callers[self._name]
        self._listener.socket.send(self._control, encode([Bye(reason)]))
