"""Which chunks reach which stage. It follows from types alone."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from omnistage.spec.base import REQUEST, Kind

if TYPE_CHECKING:
    from omnistage.spec.graph import Node

_ByOrigin = dict[str, set[Kind]]


@dataclass
class Feed:
    """What a stage reads of one origin."""

    via: str
    """Which of its `inputs` that is, or has passed by."""
    kinds: set[Kind]


def flow(
    nodes: Iterable["Node"],
    kinds: Iterable[Kind],
    entry: str | None = None,
    *,
    beside: Container[str] = (),
    at_most: bool = False,
) -> dict[str, dict[str, Feed]]:
    """For each node, its feeds by origin, when a request of these kinds is given to `entry` or to all.

    Those `beside` the entry read the request too, if it is among their inputs.

    What a stage does not accept passes it by, and is offered to the stages after it. But a chunk that one
    branch took is not offered again, through another branch, to a stage after both.

    `at_most` gives a bound for every route, wherever it enters and whichever branches it leaves out: each
    stage runs, an omni model's stages yield all that the model does, and no branch takes from another.
    """
    given = {REQUEST: set(kinds)}
    leaving: dict[str, _ByOrigin] = {} if entry else {REQUEST: given}
    taken: dict[str, _ByOrigin] = {}
    found: dict[str, dict[str, Feed]] = {}
    for node in nodes:
        accepts = set(node.accepts)
        arriving = {via: leaving[via] for via in node.inputs if via in leaving}
        if node.name == entry:
            arriving = {node.inputs[0]: given}
        elif node.name in beside and REQUEST in node.inputs:
            arriving[REQUEST] = given
        before = {} if at_most else _union(taken.get(via, {}) for via in node.inputs)
        feeds = found[node.name] = {}
        for via, carried in arriving.items():
            for origin, offered in carried.items():
                if fed := (offered & accepts).difference(() if origin == via else before.get(origin, ())):
                    feed = feeds.setdefault(origin, Feed(via, set()))
                    feed.kinds |= fed
                    feed.via = via if origin == via else feed.via
        kept = set() if node.is_helper else accepts
        passing = {origin: offered - kept for origin, offered in _union(arriving.values()).items()}
        took = _union([before, {origin: feed.kinds & kept for origin, feed in feeds.items()}])
        for name in (node.name, *node.members):
            made = {node.name: node.yields(node.name if at_most else name)}
            taken[name], leaving[name] = took, passing | (made if feeds or at_most else {})
    return found


def _union(many: Iterable[_ByOrigin]) -> _ByOrigin:
    union: _ByOrigin = {}
    for some in many:
        for origin, kinds in some.items():
            union.setdefault(origin, set()).update(kinds)
    return union
