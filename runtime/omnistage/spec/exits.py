"""The failures that a worker or a gateway tells the operator of by its exit code. Any other exits with 1.

The codes are those of sysexits.h. Images outlive operators, so a code never changes its meaning.
"""

from collections.abc import Iterable
from typing import ClassVar

_WRAPPERS = ("stage", "members", "callees", "graph", "nodes")


class Fatal(Exception):
    """The message is one line, which the pipeline's status shows."""

    exit_code: ClassVar[int]


class ModelUnavailable(Fatal):
    """The message says what to change."""

    exit_code = 69


class GroupBroken(Fatal):
    """The cause is in another pod of the replica."""

    exit_code = 75


class ImageTooOld(Fatal):
    exit_code = 78

    def __init__(self, unknown: Iterable[tuple[str, str | None]]) -> None:
        """Each is a dotted path in a pod's config, with its value if only that is new."""
        names = (_as_written(path) + (f": {value}" if value else "") for path, value in unknown)
        super().__init__(f"this image does not know {', '.join(f'`{n}`' for n in dict.fromkeys(names))}")


def _as_written(path: str) -> str:
    *parents, field = (step for step in path.split(".") if not step.isdecimal())
    return ".".join([*(step for step in parents if step not in _WRAPPERS), field])
