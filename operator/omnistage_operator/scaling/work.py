"""The work that traffic makes for each stage, in replicas, from a run of loads. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from omnistage_operator.scaling.depth import Load

_FEW = 10
"""Requests. Fewer say too little of a rate or of a cost."""


@dataclass(frozen=True)
class Reading:
    """Of one stage, over some seconds."""

    seconds: float
    ready: int
    capacity: int
    depth: float
    computing: float
    needed: int
    served: int

    @classmethod
    def of(cls, loads: Sequence[Load], seconds: float) -> Self:
        first, last = loads[0], loads[-1]
        needed = _gained(first.needed, last.needed)
        return cls(
            seconds,
            last.ready,
            last.capacity,
            fmean(load.depth for load in loads),
            fmean(load.computing for load in loads),
            needed,
            _gained(first.served, last.served) if last.served.keys() == last.needed.keys() else needed,
        )


class Meter:
    """Of one stage. Its work is the replicas that it keeps busy, raised by the requests that it misses.

    An engine that batches is quicker for each request while it has room, so its slots in use understate its
    work. It would lose replicas, fill up, win them back, and so on. So when a full stage has been given
    room, the meter notes how much cheaper a request has come to look, and corrects for that from then on.
    """

    def __init__(self) -> None:
        self._when_full: tuple[int, float] | None = None
        """Its replicas, and the replica-seconds of a request."""
        self._factor, self._factor_until = 1.0, 0.0

    def work(self, reading: Reading, is_full: bool, now: float, memory_seconds: float) -> float:
        busy = reading.computing / reading.capacity if reading.capacity else 0
        each = reading.seconds / reading.served if reading.served >= _FEW else 0
        if is_full:
            self._when_full = (reading.ready, reading.ready * each) if each else None
        elif self._when_full and reading.computing >= 0.95 * reading.depth:  # the backlog is gone
            (ready, cost), self._when_full = self._when_full, None
            if reading.ready > ready and busy and each:
                self._factor, self._factor_until = max(1, cost / (busy * each)), now + memory_seconds
        factor = self._factor if now < self._factor_until else 1
        used = reading.ready if is_full else min(reading.ready, busy * factor)
        return used * (reading.needed + _FEW) / (reading.served + _FEW)


def _gained(before: Mapping[str, int], after: Mapping[str, int]) -> int:
    """Counts are by pod, and begin anew when it restarts."""
    return sum(max(0, count - before[pod]) for pod, count in after.items() if pod in before)
