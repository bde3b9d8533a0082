"""Gives each leader its followers. It goes by the pods alone, so groups heal while a spec is invalid."""

from collections.abc import Callable, Mapping
from time import monotonic

from omnistage.spec.fields.scaling import Rollout
from omnistage_operator.client.api import FIELD_MANAGER, Api, ApiError
from omnistage_operator.client.kinds import Object
from omnistage_operator.groups.group import Group, groups_in
from omnistage_operator.groups.scheduling import REST_SECONDS, admitted, must_give_way
from omnistage_operator.names import GROUP_LABEL, LEADER_ANNOTATION
from omnistage_operator.observed import Observed, has_ended, is_leaving, stage_of
from omnistage_operator.status.events import News
from omnistage_operator.status.problems import Problem


class GroupKeeper:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._rests: dict[str, float] = {}
        self.wait_seconds: Mapping[str, int] = {}
        """Each stage's `rollout.waitSeconds`, in the last spec that was valid."""
        self.is_waiting = False

    def run(self, observed: Observed, announce: Callable[[News], None]) -> Problem | None:
        """Returns why a follower cannot be made, if one cannot."""
        self._rests = {stage: end for stage, end in self._rests.items() if end > monotonic()}
        groups, problem = groups_in(observed), None
        self.is_waiting = not all(group.is_placed for group in groups)
        for group in admitted(groups, self._rests):
            stage, is_refused = stage_of(group.leader), False
            try:
                self._complete(group)
            except ApiError as error:
                if not error.is_refusal:
                    raise
                advice = "check the namespace's quota, which must hold all pods of a replica"
                message = f"stage {stage!r}: a replica's other pods are refused ({error.message}); {advice}"
                problem, is_refused = Problem("PodRefused", message), True
            if must_give_way(
                group, is_refused, self.wait_seconds.get(stage, Rollout().wait_seconds), observed
            ):
                self._rests[stage] = monotonic() + REST_SECONDS
                self._api.delete(group.leader)
                name = group.leader["metadata"]["name"]
                announce(News("GaveWay", f"pod/{name} got only some of its nodes, and gave them back"))
        return problem

    def _complete(self, group: Group) -> None:
        """The policy comes first, so that no rank ever listens without it."""
        policy = group.network_policy()
        if not group.policy or group.policy["spec"] != policy["spec"]:
            self._api.apply(policy)
        if group.is_gated or group.leader["metadata"]["labels"].get(GROUP_LABEL) != group.uid:
            self._patch(group.leader, group.admission())
        for rank in group.missing_ranks:
            try:
                self._api.create(group.follower(rank))
            except ApiError as error:
                if error.status != 409:
                    raise
        for pod in group.followers:
            if has_ended(pod) and not is_leaving(pod):
                self._api.delete(pod)
        for pod in group.live_followers:
            if pod["metadata"].get("annotations", {}).get(LEADER_ANNOTATION, "") != group.address:
                self._patch(pod, {"metadata": {"annotations": {LEADER_ANNOTATION: group.address}}})

    def _patch(self, pod: Object, changes: Object) -> None:
        try:
            self._api.patch(pod, changes, FIELD_MANAGER)
        except ApiError as error:
            if error.status != 404:
                raise
