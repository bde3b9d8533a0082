"""A listener who plays each piece of a speech as soon as it is there."""

_INAUDIBLE_SECONDS = 0.02


class Playback:
    def __init__(self) -> None:
        self.seconds = 0.0
        self.underruns = 0
        self.dry_at: float | None = None
        """When all that has come will have been played."""

    def add(self, seconds: float, now: float) -> None:
        if self.dry_at is not None and now > self.dry_at + _INAUDIBLE_SECONDS:
            self.underruns += 1
        self.dry_at = max(self.dry_at or now, now) + seconds
        self.seconds += seconds
