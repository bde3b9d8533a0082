"""How much a replica is computing, and whether it gets anywhere."""

from collections.abc import Callable
from time import monotonic

from omnistage.telemetry.gauge import Gauge

_SHORTEST_SPAN = 0.001
"""In a shorter one a stage has only passed a token on."""
_MOST_SPANS = 64


class ComputeLoad:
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


class Clock:
    """One job's share of the load. It runs unless the job waits."""

    def __init__(self, compute_load: ComputeLoad) -> None:
        self.seconds = 0.0
        self.computing = False
        self._born = self.since = monotonic()
        self._compute_load = compute_load
        self._waits = 0
        self._running = self._in_background = False
        self._spans: list[tuple[float, float]] = []
        self.on_speech: Callable[[float, float, float], None] | None = None
        """Gets seconds of speech, the time that they took, and how many jobs were computed meanwhile."""
        self._shared = self._area_since = 0.0
        self._at_last_speech: tuple[float, float] | None = None

    def run(self, running: bool) -> None:
        self._running = running
        self._update()

    def pause(self) -> None:
        self._waits += 1
        self._update()

    def go_on(self) -> None:
        self._waits -= 1
        self._update()

    def compute_in_background(self, computing: bool) -> None:
        self._in_background = computing
        self._update()

    def note_speech(self, seconds: float) -> None:
        """The first piece is not passed on: its time is the prompt's too, and nobody hears that as a gap."""
        if self.on_speech and seconds > 0:
            shared = self._compute_load.computing.area - self._area_since if self.computing else 0
            last, self._at_last_speech = self._at_last_speech, (self.seconds_so_far(), self._shared + shared)
            if last and (computed := self._at_last_speech[0] - last[0]) > 0:
                self.on_speech(seconds, computed, (self._at_last_speech[1] - last[1]) / computed)

    def seconds_so_far(self) -> float:
        return self.seconds + (monotonic() - self.since if self.computing else 0)

    def spans(self) -> list[tuple[float, float]]:
        """Call it once, as the job ends."""
        if self.computing:
            self._note(monotonic())
        return self._spans.copy()

    def _update(self) -> None:
        computing = self._running and (self._in_background or not self._waits)
        if computing and not self.computing:
            self.since = self._compute_load.start()
            if self.on_speech:
                self._area_since = self._compute_load.computing.area
        elif self.computing and not computing:
            now = self._compute_load.stop()
            self.seconds += now - self.since
            if self.on_speech:
                self._shared += self._compute_load.computing.area - self._area_since
            if now - self.since > _SHORTEST_SPAN:
                self._note(now)
        self.computing = computing

    def _note(self, now: float) -> None:
        start, spans = self.since - self._born, self._spans
        if spans and (start - spans[-1][1] < _SHORTEST_SPAN or len(spans) == _MOST_SPANS):
            start = spans.pop()[0]
        spans.append((start, now - self._born))
