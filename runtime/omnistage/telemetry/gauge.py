"""A count, and its average over the last few seconds."""

from collections import deque
from time import monotonic

WINDOW_SECONDS = 5


class Gauge:
    """Weighted by time and not sampled, so that work shorter than any sampling period counts too."""

    def __init__(self) -> None:
        now = monotonic()
        # One tuple, replaced whole, since another thread reads it: the time, the count and its integral.
        self._latest = (now, 0, 0.0)
        self._marks = deque([self._latest], maxlen=WINDOW_SECONDS + 1)

    @property
    def count(self) -> int:
        return self._latest[1]

    def add(self, change: int) -> float:
        """Returns the time."""
        then, count, area = self._latest
        now = monotonic()
        self._latest = (now, count + change, area + count * (now - then))
        return now

    @property
    def area(self) -> float:
        """The count's integral over all time."""
        then, count, area = self._latest
        return area + count * (monotonic() - then)

    def tick(self) -> None:
        """Call it once a second."""
        self.add(0)
        self._marks.append(self._latest)

    def average(self) -> float:
        start, _, area_before = self._marks[0]
        then, count, area = self._latest
        now = monotonic()
        return (area + count * (now - then) - area_before) / max(now - start, 1e-9)
