"""One worker, as a gateway sees it."""

import asyncio
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from omnistage.placement_protocol import (
    Accepted,
    Call,
    Ended,
    Failed,
    Fence,
    Fenced,
    InputLost,
    Load,
    Produced,
    Refused,
    Release,
    ReplicaState,
    Reply,
    Watch,
    gateway_decoder,
)
from omnistage.routing.affinity import Affinity
from omnistage.transport.link import Link
from omnistage.transport.log import Log
from omnistage.transport.messages import Message

logger = logging.getLogger(__name__)
_REDIAL_SECONDS = (0.05, 0.2, 0.5, 1.0, 2.0)
_ROUND_TRIP_SECONDS = 600
_NO_STREAM = ""
_REPORTS = (Accepted, Refused, Produced, Ended, Failed, InputLost, Fenced)


class Work(Protocol):
    """A placement, as its queue and its replica see it."""

    stream: str
    probe: int
    suspect: bool
    avoid: "Replica | None"
    affinity: Affinity | None

    @property
    def pinned_weights(self) -> int | None: ...
    def has_reached(self, stages: Collection[str]) -> bool: ...
    def offer_to(self, replica: "Replica") -> None: ...
    def on_report(self, report: Message) -> None: ...
    def on_lost(self, replica: "Replica", reason: str) -> None: ...


class Group(Protocol):
    """The pool that a replica is in."""

    stage: str
    replicas: dict[str, "Replica"]
    probes: int

    def admits(self, replica: "Replica") -> bool: ...
    def review(self) -> None: ...
    def dispatch(self) -> None: ...


@dataclass
class Network:
    """What a router's replicas share."""

    dial: Callable[[str, Link], None]
    logs: dict[str, Log]
    """The streams that workers read from this process."""
    is_gateway: bool
    closed: bool = False


class Replica:
    def __init__(self, network: Network, pool: Group, address: str) -> None:
        self.address = address
        self.listed = True
        """Discovery says that it is ready. One that is not keeps its link until its streams are released."""
        self.placements: dict[str, Work] = {}
        self.load: Load | None = None
        self.state: ReplicaState | None = None
        self.trouble = ""
        self.last_offer = 0
        self._network, self._pool, self._loop = network, pool, asyncio.get_running_loop()
        self._running: set[str] = set()
        self._alone: str | None = None
        """The stream that has been its only work from the start."""
        self._replies: dict[int, asyncio.Future[Reply]] = {}
        self._failures = 0
        self._redial: asyncio.TimerHandle | None = None
        self._connect()

    @property
    def capacity(self) -> int:
        return self.load.capacity if self.load and self.listed and self._pool.admits(self) else 0

    @property
    def weights(self) -> int:
        return self.state.weights.version if self.state else 0

    @property
    def busy(self) -> int:
        return len(self._running) + (self.load.others if self.load else 0)

    def add(self, placement: Work) -> None:
        self.placements[placement.stream] = placement
        self._running.add(placement.stream)
        self._alone = placement.stream if self.busy == 1 else None

    def had_company(self, placement: Work) -> bool:
        return placement.stream != self._alone

    def runs(self, key: str) -> bool:
        return any((own := self.placements[stream].affinity) and own.key == key for stream in self._running)

    def fits(self, placement: Work) -> bool:
        if self.busy >= self.capacity or self.answered < placement.probe:
            return False
        return not (placement.suspect and any(self.placements[stream].suspect for stream in self._running))

    def probe(self) -> None:
        """A worker answers a fence whether or not it knows the stream."""
        self.link.send(Fence(_NO_STREAM, self._pool.probes, []))

    def remove(self, placement: Work) -> None:
        """Frees its slot and its stream. The caller then dispatches the pool."""
        del self.placements[placement.stream]
        self._running.discard(placement.stream)
        self.link.send(Release(placement.stream))
        if not self.listed:
            self.retire()

    def retire(self) -> None:
        self.listed = False
        if not self.placements:
            if self._redial:
                self._redial.cancel()
            self._pool.replicas.pop(self.address, None)
            self.link.close("it is no longer listed")

    async def call(
        self, method: str, arguments: bytes, seconds: float, version: int = 0, member: str = ""
    ) -> Reply:
        number = self.link.next_id()
        if self.state is None:
            return Reply(number, error=f"not connected: {self.trouble or 'still dialling'}")
        reply: asyncio.Future[Reply] = self._loop.create_future()
        self._replies[number] = reply
        self.link.send(Call(number, method, arguments, seconds, version, member))
        try:
            # The worker's own time-out says more, and a conductor's comes after its members'.
            return await asyncio.wait_for(reply, seconds + (3 if member else 1))
        except TimeoutError:
            return Reply(number, error=f"no result in {seconds:g} s")
        finally:
            self._replies.pop(number, None)

    async def round_trip(self) -> None:
        """Returns once it has taken in all that was sent before, or is gone. Any call is answered."""
        await self.call("", b"{}", _ROUND_TRIP_SECONDS)

    def on_message(self, link: Link, message: Message) -> None:
        if isinstance(message, Fenced) and message.stream == _NO_STREAM:
            self.answered = message.round
            self._pool.dispatch()
        elif isinstance(message, _REPORTS):
            if placement := self.placements.get(message.stream):
                if isinstance(message, Ended):
                    self._running.discard(message.stream)
                placement.on_report(message)
                self._pool.dispatch()
        elif isinstance(message, Load):
            if link.name != self._pool.stage:  # its pod is gone, and another has the address
                link.close(f"stage {link.name!r} answers there")
                return
            self.load, self.trouble, self._failures = message, "", 0
            self._alone = None if message.others else self._alone
            self._pool.dispatch()
        elif isinstance(message, ReplicaState) and link.name == self._pool.stage:
            self.state = message
            self._pool.review()
        elif isinstance(message, Reply) and (reply := self._replies.get(message.id)) and not reply.done():
            reply.set_result(message)

    def on_closed(self, link: Link, reason: str) -> None:
        if self.listed and reason != self.trouble and not self._network.closed:
            level = logging.INFO if self.load and not self.placements else logging.WARNING
            logger.log(level, "no link to stage %r at %s: %s", self._pool.stage, self.address, reason)
        self.load, self.state, self.trouble = None, None, reason
        for number, reply in self._replies.items():
            if not reply.done():
                reply.set_result(Reply(number, error=reason))
        for placement in list(self.placements.values()):
            placement.on_lost(self, reason)
        self._pool.review()
        if self.listed and not self._network.closed:
            delay = _REDIAL_SECONDS[min(self._failures, len(_REDIAL_SECONDS) - 1)]
            self._failures += 1
            self._redial = self._loop.call_later(delay, self._connect)

    def _connect(self) -> None:
        self.link = Link(self, self._network.logs, gateway_decoder, self._loop.call_soon)
        self.link.send(Watch(self._network.is_gateway))
        self.answered = self._pool.probes
        """The last probe that it is known to have outlived. It has no capacity until this link answers."""
        self._network.dial(self.address, self.link)
