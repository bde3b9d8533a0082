"""What is wrong with a pipeline, and where."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Fault:
    path: Path
    message: str
    stage: str | None = None
    line: int | None = None
    is_doubt: bool = False
    """It is no fault that we know of, but something that cannot be checked from the file."""

    @property
    def field(self) -> str:
        return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path).lstrip(".")

    def __str__(self) -> str:
        where = f"stage {self.stage!r}, {self.field}" if self.stage else self.field
        message = f"not checked: {self.message}" if self.is_doubt else self.message
        return f"{where}: {message}" if where else message


class InvalidPipeline(ValueError):
    def __init__(self, faults: Sequence[Fault]) -> None:
        super().__init__("; ".join(map(str, faults)))
        self.faults = faults


def suggest(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """The end of a message about an unknown name."""
    names = sorted(known)
    if close := get_close_matches(word, names, n=1):
        return f"did you mean {close[0]!r}?"
    return otherwise or f"use one of {', '.join(names)}"
