"""`routing: prefix`: which replica a conversation prefers.

Rendezvous hashing gives every gateway the same order with nothing shared, and a new replica takes only its
own share of the conversations.
"""

from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple, Protocol, TypeVar

_SLACK_WHEN_NEW, _SLACK = 2, 8
"""A replica is passed over once it runs so many more requests than a multiple of the least loaded one's."""


class Affinity(NamedTuple):
    key: str
    is_new: bool
    """Nothing of it has been answered yet, so a replica is unlikely to hold much of it."""

    @classmethod
    def of(cls, *parts: object, is_new: bool) -> "Affinity":
        return cls(blake2b(ascii(parts).encode(), digest_size=8).hexdigest(), is_new)


class Candidate(Protocol):
    address: str

    @property
    def busy(self) -> int: ...
    def runs(self, key: str) -> bool: ...


Chosen = TypeVar("Chosen", bound=Candidate)


def preferred(affinity: Affinity, candidates: Sequence[Chosen], least_loaded: Chosen) -> Chosen:
    """A conversation has one request at a time. Several with one key are many clients', and are spread."""
    least = least_loaded.busy
    bound = 1.5 * least + _SLACK_WHEN_NEW if affinity.is_new else 2 * least + _SLACK
    for each in sorted(
        candidates, key=lambda each: blake2b(f"{affinity.key}{each.address}".encode()).digest()
    ):
        if each.busy <= least or (each.busy < bound and not each.runs(affinity.key)):
            return each
    return least_loaded
