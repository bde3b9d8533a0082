"""Keeps groups that have half their nodes from holding them against each other. Pure.

The scheduler places a pod at a time. So a stage's groups are let in one after the other, and one that stays
half placed gives its nodes back, for whoever else waits.
"""

from collections.abc import Collection, Sequence

from omnistage_operator.groups.group import Group
from omnistage_operator.names import digest
from omnistage_operator.observed import Observed, condition_of, revision_of, stage_of

REST_SECONDS = 30
"""Before a stage asks again for what it gave back: pods must end, and the scheduler backs off for 10 s."""
_LEAST_WAIT_SECONDS = 2


def admitted(groups: Sequence[Group], resting: Collection[str]) -> list[Group]:
    """Those that may ask for nodes. Revisions do not queue behind each other: a new one may be the cure."""

    def queue(group: Group) -> tuple[str, str]:
        return stage_of(group.leader), revision_of(group.leader)

    chosen = [group for group in groups if not group.is_gated]
    busy = {queue(group) for group in chosen if not group.is_placed}
    for group in groups:
        if group.is_gated and queue(group) not in busy and stage_of(group.leader) not in resting:
            busy.add(queue(group))
            chosen.append(group)
    return chosen


def must_give_way(group: Group, is_refused: bool, wait_seconds: int, observed: Observed) -> bool:
    """Later than a rollout makes room. The time differs by group, so that one outlasts the others."""
    pods = [group.leader, *group.live_followers]
    conditions = [condition_of(pod, "PodScheduled") for pod in pods]
    is_stuck = is_refused or any(each.get("reason") == "Unschedulable" for each in conditions)
    if not is_stuck or not any(pod["spec"].get("nodeName") for pod in pods):
        return False
    waited = min(observed.seconds_since(each.get("lastTransitionTime")) for each in conditions)
    luck = int(digest(group.uid)[:4], 16) / 0x10000
    return waited >= max(wait_seconds, _LEAST_WAIT_SECONDS) * (2 + luck)
