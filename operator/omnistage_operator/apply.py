"""Brings live objects in line with rendered ones: all of them or, if one would be refused, none."""

from collections.abc import Callable, Sequence

from omnistage.spec.base import GATEWAY
from omnistage_operator.client.api import ONLY_IF_ABSENT, Api, ApiError
from omnistage_operator.client.kinds import DEPLOYMENT, ROLE_BINDING, Object, kind_of, title_of
from omnistage_operator.hand_edits import reclaimed, without_count
from omnistage_operator.names import digest
from omnistage_operator.observed import content_of, is_controlled_by, stage_of
from omnistage_operator.status.problems import Problem

Change = tuple[Object, Object | None]
"""What to apply, and what is there now."""


class Applier:
    """For one pipeline. It remembers what it found in order, so that a settled pipeline costs only reads."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._in_order: set[str] = set()

    def plan(self, rendered: Sequence[Object], owned: Sequence[Object]) -> list[Change]:
        """Raises `Problem`."""
        known = {title_of(obj): obj for obj in owned}
        pairs = [(obj, known.get(title_of(obj)) or self._try_creating(obj)) for obj in rendered]
        changes: list[Change] = []
        in_order = set()
        for obj, live in pairs:
            if live:
                self._settle_ownership(obj, live)
                mark = _mark(obj, live)
                # One that was found only by its name is written in any case, and is known from then on.
                if (mark in self._in_order or self._changes_nothing(obj, live)) and title_of(obj) in known:
                    in_order.add(mark)
                    continue
            changes.append((obj, live))
        self._in_order = in_order
        return changes

    def write(self, changes: Sequence[Change], on_written: Callable[[Object], None]) -> list[Object]:
        """Returns the objects as they now are. Raises `Problem`."""
        written = []
        for obj, live in changes:
            written.append(self._send(obj, live))
            on_written(written[-1])
            self._in_order.add(_mark(obj, written[-1]))
        return written

    def _settle_ownership(self, obj: Object, live: Object) -> None:
        before = live["metadata"].get("managedFields", [])
        entries = reclaimed(live) or before
        if obj["kind"] == DEPLOYMENT.name and "replicas" not in obj["spec"]:
            entries = without_count(entries)
        if entries != before:
            self._api.set_managed_fields(live, entries)

    def _changes_nothing(self, obj: Object, live: Object) -> bool:
        """Only the API server knows its defaults and how it spells a quantity, so it does the comparing."""
        return content_of(self._send(obj, live, dry_run=True)) == content_of(live)

    def _try_creating(self, obj: Object) -> Object | None:
        """Writes nothing. Returns the object if it is there after all."""
        # A binding cannot be tried before its Role exists. It holds nothing of the user's.
        if obj["kind"] == ROLE_BINDING.name:
            return self._look_up(obj)
        try:
            self._send(obj, None, dry_run=True)
        except Problem:
            if live := self._look_up(obj):
                return live
            raise
        except ApiError as error:
            if error.status != 409:
                raise
            return self._look_up(obj)
        return None

    def _look_up(self, obj: Object) -> Object | None:
        """By name, which finds someone else's object, and one of ours that has lost its labels."""
        metadata = obj["metadata"]
        live = self._api.get(kind_of(obj), metadata["namespace"], metadata["name"])
        if live and not is_controlled_by(live, metadata["ownerReferences"][0]["uid"]):
            owners = [f"{ref['kind']} {ref['name']!r}" for ref in live["metadata"].get("ownerReferences", [])]
            whose = f"belongs to {owners[0]}" if owners else "is not this pipeline's"
            advice = "delete it, or rename the pipeline or the stage"
            raise Problem("NameConflict", f"{_who(obj)}: {title_of(obj)} exists and {whose}; {advice}")
        return live

    def _send(self, obj: Object, live: Object | None, *, dry_run: bool = False) -> Object:
        # With its UID, the write fails if another object has taken the name meanwhile. And two pipelines
        # can want one new name (`a-b`/`c` and `a`/`b-c`) at one moment.
        condition = {"uid": live["metadata"]["uid"]} if live else ONLY_IF_ABSENT
        obj = obj | {"metadata": obj["metadata"] | condition}
        try:
            return self._api.apply(obj, dry_run=dry_run)
        except ApiError as error:
            if not error.is_refusal:
                raise
            message = f"{_who(obj)}: the API server refuses {title_of(obj)}: {error.message}"
            raise Problem("ObjectRefused", f"{message}; correct the field that it comes from") from None


def _who(obj: Object) -> str:
    return "the gateway" if stage_of(obj) == GATEWAY else f"stage {stage_of(obj)!r}"


def _mark(obj: Object, live: Object) -> str:
    return digest([obj, content_of(live)])
