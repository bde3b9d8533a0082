"""One stage's part in one request, as the gateway knows it."""

from asyncio import TimerHandle
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from omnistage.placement_protocol import Position, Recovery
from omnistage.routing.affinity import Affinity
from omnistage.routing.plan import Step
from omnistage.routing.pool import Pool
from omnistage.routing.replica import Replica
from omnistage.transport.messages import End, Message, Record
from omnistage.transport.reader import Reader


class State(Enum):
    PENDING = auto()
    """Its turn has not come."""
    QUEUED = auto()
    OFFERED = auto()
    RUNNING = auto()
    ENDED = auto()
    SKIPPED = auto()
    """Its inputs ended with nothing that it takes."""


@dataclass(slots=True)
class Times:
    """On the clock of `time.monotonic`; None for what has not happened."""

    queued: float | None = None
    offered: float | None = None
    accepted: float | None = None
    first_chunk: float | None = None
    first_audio: float | None = None
    ended: float | None = None


@dataclass(slots=True)
class History:
    """What a stage's output so far commits its next epoch to. A fresh start forgets it."""

    placed: bool = False
    consumed: bool = False
    """Someone has acted on it."""
    exposed: bool = False
    """The client has some of it."""
    untraced: bool = False
    """A consumer was lost along with it, so nobody knows how far it was read."""
    replayable: bool = True
    recovery: Recovery = "none"
    resumed: list[Record] = field(default_factory=list)
    reader: Reader | None = None
    """The gateway's own, for an output or for a stream that it keeps."""
    unread: list[Record] = field(default_factory=list)
    weights: int = 0
    """The version that it was last offered to."""

    @property
    def pinned(self) -> bool:
        """Only a replica with the same weights may go on with it."""
        return self.placed and self.consumed


class Owner(Protocol):
    """The run that a placement is in. A call's changes when it becomes another call's input."""

    placements: dict[str, "Placement"]

    def has_reached(self, stages: Collection[str]) -> bool: ...
    def offer(self, placement: "Placement", replica: Replica) -> None: ...
    def on_report(self, placement: "Placement", report: Message) -> None: ...
    def on_records(self, placement: "Placement", records: list[Record]) -> None: ...
    def lose(self, placement: "Placement", reason: str) -> None: ...
    def lose_stream(self, producer: "Placement", reason: str, permanent: bool) -> None: ...


@dataclass(slots=True, eq=False)
class Placement:
    run: Owner
    name: str
    step: Step
    pool: Pool
    affinity: Affinity | None = None
    state: State = State.PENDING
    epoch: int = 0
    stream: str = ""
    replica: Replica | None = None
    """None also when the stream is lost, or when the gateway holds it."""
    produced: int = 0
    first: Record | None = None
    end: End | None = None
    keep: bool = False
    lost: bool = False
    retries: int = 0
    probe: int = 0
    """A retry goes only to a replica that has answered this probe, since others may have died too."""
    had_company: bool = False
    """The replica that it lost had other work, which may be what killed it."""
    suspect: bool = False
    """Two replicas died under it and others. It is kept apart from those, to find the one that kills."""
    avoid: Replica | None = None
    positions: dict[str, Position] = field(default_factory=dict)
    """Where it stands in inputs that were lost, until it is told where they are now."""
    history: History = field(default_factory=History)
    queue_timer: TimerHandle | None = None
    times: Times = field(default_factory=Times)

    @property
    def retried(self) -> bool:
        return self.retries > 0

    @property
    def may_retry(self) -> bool:
        return self.retries < (2 if self.had_company else 1)

    @property
    def pinned_weights(self) -> int | None:
        return self.history.weights if self.history.pinned else None

    def has_reached(self, stages: Collection[str]) -> bool:
        return self.run.has_reached(stages)

    def offer_to(self, replica: Replica) -> None:
        self.run.offer(self, replica)

    def on_report(self, report: Message) -> None:
        self.run.on_report(self, report)

    def on_lost(self, replica: Replica, reason: str) -> None:
        if self.replica is replica:
            self.run.lose(self, reason)

    def has_nothing_of(self, kinds: int) -> bool:
        return self.end is not None and not self.produced & kinds
