"""What a pass reads of one pipeline's objects. Kinds that seldom change are listed only when they have."""

from omnistage_operator.client.api import Api
from omnistage_operator.client.kinds import (
    AUTOSCALER,
    DEPLOYMENT,
    LIMIT_RANGE,
    OPTIONAL,
    OWNED,
    Kind,
    Object,
    kind_of,
)
from omnistage_operator.names import pipeline_selector
from omnistage_operator.observed import content_of

_QUIET = tuple(kind for kind in OWNED if kind not in (DEPLOYMENT, AUTOSCALER, *OPTIONAL))
"""They are watched, and no pass reads their status."""


class Listings:
    """`notice` is called from the watch, while a pass in another thread calls the rest."""

    def __init__(self, api: Api, namespace: str, name: str) -> None:
        self._api, self._namespace, self._selector = api, namespace, pipeline_selector(name)
        self._held: dict[Kind, dict[str, Object]] = {}
        self._current: set[Kind] = set()

    def find(self, kind: Kind) -> list[Object]:
        if kind in self._current and kind in self._held:
            return list(self._held[kind].values())
        # In this order, so that an event during the call makes the next pass list it again.
        self._held.pop(kind, None)
        if is_kept := kind in (*_QUIET, LIMIT_RANGE):
            self._current.add(kind)
        found = self._api.find(kind, self._namespace, "" if kind == LIMIT_RANGE else self._selector)
        self._held[kind] = {obj["metadata"]["name"]: obj if is_kept else _only_version(obj) for obj in found}
        return found

    def notice(self, kind: Kind, obj: Object, is_gone: bool) -> bool:
        """Whether the event tells of anything that the last pass has neither read nor written."""
        held = self._held.get(kind, {}).get(obj["metadata"]["name"])
        if held and not is_gone:
            is_same = kind in _QUIET and content_of(obj) == content_of(held)
            if is_same or _version(obj) <= _version(held):
                return False
        self._current.discard(kind)
        return True

    def keep(self, written: Object) -> None:
        if (kind := kind_of(written)) in _QUIET:
            self._held[kind][written["metadata"]["name"]] = written

    def forget(self) -> None:
        self._current.clear()

    def assume_empty(self) -> None:
        """For a pipeline that is new. An object that is there after all is found when its name is tried."""
        self._held |= {kind: {} for kind in _QUIET}
        self._current.update(_QUIET)


def _version(obj: Object) -> tuple[int, str]:
    """Within a kind, versions are decimal numbers that grow."""
    version = obj["metadata"]["resourceVersion"]
    return len(version), version


def _only_version(obj: Object) -> Object:
    return {"metadata": {"resourceVersion": obj["metadata"]["resourceVersion"]}}
