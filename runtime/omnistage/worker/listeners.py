"""How many listeners a replica can keep ahead of, from what a second of speech has cost it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from time import monotonic

_HEADROOM = 0.6
"""A second of speech may take this long."""
_HOPELESS = 0.9
"""One that needs this long for a lone listener speaks in real time on purpose, or can never keep ahead."""
_LAGGING = 1.2
_EVIDENCE_SECONDS, _SURE_SECONDS, _MEMORY_SECONDS = 0.5, 8, 30
"""Of speech."""
TRIAL_SECONDS = 10
"""A new replica speaks to one listener alone until it knows its pace, or that one leaves, or for so long."""
_RETRY_SECONDS = 300
LINGER_SECONDS = 1
"""The limit outlasts the last listener, or all who wait would be let in together."""


@dataclass
class _Cost:
    """Sums, in which older speech counts for less."""

    spoken: float = 0
    computed: float = 0
    company: float = 0

    def add(self, spoken: float, computed: float, at_once: float) -> None:
        kept = _MEMORY_SECONDS / (_MEMORY_SECONDS + spoken)
        self.spoken = kept * self.spoken + spoken
        self.computed = kept * self.computed + computed
        self.company = kept * self.company + spoken * at_once

    @property
    def seconds(self) -> float:
        return self.computed / self.spoken

    @property
    def at_once(self) -> float:
        return self.company / self.spoken


class Listeners:
    """The cost is taken to rise in a line with the requests computed at once: steeply where they take turns,
    and hardly where they are batched or sent elsewhere."""

    def __init__(self, now: Callable[[], float] = monotonic) -> None:
        self.count = 0
        self._now = now
        self._alone, self._together = _Cost(), _Cost()
        self._reach = 0.0
        """The most that a measured load has left room for, had the next ones to take turns, and one more."""
        self._trial_ends: float | None = None
        self._together_at = self._left_at = -inf
        self._has_lagged = False

    def join(self) -> bool:
        """Returns whether the trial begins."""
        self.count += 1
        if is_first := self._trial_ends is None:
            self._trial_ends = self._now() + TRIAL_SECONDS
        return is_first

    def leave(self) -> None:
        self.count -= 1
        self._trial_ends, self._left_at = -inf, self._now()

    def note(self, spoken: float, computed: float, at_once: float, place: float = inf) -> None:
        """A piece of speech after a request's first, the time spent on it, and how many were computed.

        `place` is how many slots were taken once the request had its own. Those who came later have not yet
        shown all that they cost, so the limit rises to twice that at most.
        """
        if at_once < 1.5:
            self._alone.add(spoken, computed / max(at_once, 1), 1)
            if self._now() > self._together_at + _RETRY_SECONDS:  # or one bad moment would hold for good
                self._together, self._reach = _Cost(), 0
        else:
            self._together.add(spoken, computed, at_once)
            self._together_at = self._now()
            room = self._together.at_once * _HOPELESS / self._together.seconds
            self._reach = max(self._reach, 1 + min(room, 2 * place))
            self._has_lagged |= self._together.seconds > _LAGGING

    @property
    def limit(self) -> float:
        """There is none while nobody listens: whole answers have no gaps."""
        if not self.count and self._now() >= self._left_at + LINGER_SECONDS:
            return inf
        if self._alone.spoken < _EVIDENCE_SECONDS and self._now() < (self._trial_ends or -inf):
            return 1
        return self.learnt_limit

    @property
    def learnt_limit(self) -> float:
        if self._trial_ends is None:
            return inf
        together = self._together
        if self._alone.spoken < _EVIDENCE_SECONDS:  # it has never had a quiet moment
            return (
                _HEADROOM * together.at_once / together.seconds
                if self._has_lagged and together.spoken
                else inf
            )
        if not 0 < (alone := self._alone.seconds) < _HOPELESS:
            return inf
        allowed = _HEADROOM if alone < _HEADROOM / 2 else max(_HEADROOM, (1 + alone) / 2)
        # Only a second listener shows whether they take turns.
        least = max(allowed / alone, 2 if together.spoken < _SURE_SECONDS else 1)
        if not together.spoken:
            return least
        each = (together.seconds - alone) / (together.at_once - 1)
        by_the_line = 1 + (allowed - alone) / each if each > 0 else inf
        return max(least, min(by_the_line, self._reach))
