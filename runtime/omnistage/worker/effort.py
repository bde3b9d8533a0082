"""How much a replica is computing, and whether it gets anywhere."""

from time import monotonic

from omnistage.gauge import Gauge


class Effort:
    """A job that only waits for upstream chunks or downstream credit is not computing."""

    def __init__(self) -> None:
        self.computing = Gauge()
        self.progress_at = self._tick_at = monotonic()

    def start(self) -> float:
        """Returns the time, as `stop` does."""
        if not self.computing.count:
            self.progress_at = monotonic()
        return self.computing.add(1)

    def stop(self) -> float:
        return self.computing.add(-1)

    def tick(self) -> None:
        self._tick_at = monotonic()
        self.computing.tick()

    def seconds_stuck(self) -> float:
        """For how long there has been work and no progress, or the loop has not turned."""
        since = min(self.progress_at, self._tick_at) if self.computing.count else self._tick_at
        return monotonic() - since
