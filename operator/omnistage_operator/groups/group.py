"""One leader pod and its followers: what they are, and what they should be. Pure."""

from copy import deepcopy
from dataclasses import dataclass

from omnistage.spec.base import PIPELINE_LABEL, STAGE_LABEL
from omnistage.spec.configs import GROUP_PORT
from omnistage.transport.addresses import join_address
from omnistage_operator.client.kinds import NETWORK_POLICY, POD, Kind, Object
from omnistage_operator.names import (
    FOLLOWER_LABEL,
    GROUP_GATE,
    GROUP_LABEL,
    LEADER_ANNOTATION,
    NODE_RANK_LABEL,
    NODES_ANNOTATION,
    PIPELINE_ANNOTATION,
    digest,
)
from omnistage_operator.observed import Observed, has_ended, is_controlled_by, is_leaving, nodes_of, stage_of


@dataclass(frozen=True)
class Group:
    leader: Object
    template: Object
    """Its ReplicaSet's. The pod itself has what admission added, and may be older than the Deployment's."""
    followers: list[Object]
    """With those that are leaving or have ended."""
    policy: Object | None

    @property
    def uid(self) -> str:
        return str(self.leader["metadata"]["uid"])

    @property
    def is_gated(self) -> bool:
        return {"name": GROUP_GATE} in self.leader["spec"].get("schedulingGates", [])

    @property
    def live_followers(self) -> list[Object]:
        return [pod for pod in self.followers if not is_leaving(pod) and not has_ended(pod)]

    @property
    def missing_ranks(self) -> list[int]:
        taken = set(map(_rank_of, self.live_followers))
        return [rank for rank in range(1, nodes_of(self.template)) if rank not in taken]

    @property
    def is_placed(self) -> bool:
        pods = [self.leader, *self.live_followers]
        return not self.missing_ranks and all(pod["spec"].get("nodeName") for pod in pods)

    @property
    def address(self) -> str:
        host = self.leader.get("status", {}).get("podIP")
        return join_address(host, GROUP_PORT) if host else ""

    def admission(self) -> Object:
        """The patch that names the leader's group, and lets it be scheduled."""
        patch: Object = {"metadata": {"labels": {GROUP_LABEL: self.uid}}}
        return patch | ({"spec": {"schedulingGates": _other_gates(self.leader)}} if self.is_gated else {})

    def follower(self, rank: int) -> Object:
        """Without the stage's label, so that no Service, HPA or ReplicaSet takes it for a replica."""
        metadata, spec = deepcopy(self.template["metadata"]), deepcopy(self.template["spec"])
        labels, annotations = metadata["labels"], metadata["annotations"]
        del labels[STAGE_LABEL], annotations[NODES_ANNOTATION]
        labels.pop("pod-template-hash", None)
        labels |= {FOLLOWER_LABEL: stage_of(self.leader), GROUP_LABEL: self.uid, NODE_RANK_LABEL: str(rank)}
        annotations[LEADER_ANNOTATION] = self.address
        spec["schedulingGates"] = _other_gates(self.template)
        # A pod on a lost node keeps its name for long. Two passes that see the same choose the same.
        earlier = sorted(pod["metadata"]["uid"] for pod in self.followers if _rank_of(pod) == rank)
        suffix = f"-{rank}-{digest(earlier)[:5]}" if earlier else f"-{rank}"
        return self._owned(POD, suffix, labels, annotations, spec)

    def network_policy(self) -> Object:
        """Engines choose their ranks' ports at random, so it opens all, to the group alone."""
        own, metadata = {"matchLabels": {GROUP_LABEL: self.uid}}, self.template["metadata"]
        spec = {"podSelector": own, "policyTypes": ["Ingress"], "ingress": [{"from": [{"podSelector": own}]}]}
        labels = {PIPELINE_LABEL: metadata["labels"][PIPELINE_LABEL], GROUP_LABEL: self.uid}
        annotations = {PIPELINE_ANNOTATION: metadata["annotations"][PIPELINE_ANNOTATION]}
        return self._owned(NETWORK_POLICY, "-ranks", labels, annotations, spec)

    def _owned(self, kind: Kind, suffix: str, labels: Object, annotations: Object, spec: Object) -> Object:
        """Kubernetes deletes it once the leader has drained and gone."""
        leader = self.leader["metadata"]
        owner = {"apiVersion": POD.api_version, "kind": POD.name, "name": leader["name"], "uid": self.uid}
        metadata = {
            "name": leader["name"] + suffix,
            "namespace": leader["namespace"],
            "labels": labels,
            "annotations": annotations,
            "ownerReferences": [owner | {"controller": True}],
        }
        return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata, "spec": spec}


def groups_in(observed: Observed) -> list[Group]:
    """Oldest first, without those whose leader is leaving."""
    groups = []
    for owner in observed.replica_sets:
        if nodes_of(template := owner["spec"]["template"]) == 1:
            continue
        for pod in observed.pods_of(stage_of(template)):
            if is_controlled_by(pod, owner["metadata"]["uid"]):
                uid = pod["metadata"]["uid"]
                followers = [each for each in observed.followers if is_controlled_by(each, uid)]
                policy = next((each for each in observed.group_policies if is_controlled_by(each, uid)), None)
                groups.append(Group(pod, template, followers, policy))
    return sorted(groups, key=lambda group: (group.leader["metadata"]["creationTimestamp"], group.uid))


def _rank_of(pod: Object) -> int:
    rank = pod["metadata"]["labels"].get(NODE_RANK_LABEL, "")
    return int(rank) if rank.isdecimal() else 0


def _other_gates(pod: Object) -> list[Object]:
    return [gate for gate in pod["spec"].get("schedulingGates", []) if gate["name"] != GROUP_GATE]
