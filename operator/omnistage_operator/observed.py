"""What the cluster holds of one pipeline, and the questions that are asked of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from omnistage.spec.base import GATEWAY, REVISION_LABEL, STAGE_LABEL
from omnistage_operator.client.kinds import DEPLOYMENT, SERVICE, Kind, Object
from omnistage_operator.names import GUESTS_ANNOTATION, LAYOUT_LABEL, NODES_ANNOTATION, STAGES_ANNOTATION
from omnistage_operator.scaling.bounds import bounds_of

_ROLLOUT_COUNT = "deployment.kubernetes.io/revision"


class Limit(NamedTuple):
    """The stage that holds the pipeline back."""

    stage: str
    why: str


@dataclass(frozen=True)
class Reports:
    """What the pods say of themselves that changes seldom, by stage."""

    capacity: Mapping[str, int] = field(default_factory=dict)
    sleeping: Mapping[str, int] = field(default_factory=dict)
    silent: Mapping[str, str] = field(default_factory=dict)
    """Why the queue depth has been unknown for a while."""
    has_public_port: bool | None = None
    """Whether all ready gateways do. A pipeline can keep an image that has none."""
    shares: Mapping[str, int] = field(default_factory=dict)
    """The replicas that `gpuBudget` is best spent on, once the load has said so."""
    limit: Limit | None = None


@dataclass(frozen=True)
class Observed:
    owned: Sequence[Object] = ()
    """Objects that the pipeline controls."""
    replica_sets: Sequence[Object] = ()
    pods: Sequence[Object] = ()
    code: Mapping[str, Object] = field(default_factory=dict)
    """The user's ConfigMaps that `python.configMapRef` names."""
    autoscalers: Sequence[Object] = ()
    """HPAs: ours, and those that KEDA has made."""
    limit_ranges: Sequence[Object] = ()
    quotas: Sequence[Object] = ()
    """The namespace's, if one refuses a pod of this pipeline."""
    reports: Reports = field(default_factory=Reports)
    was_ready: bool = False
    now: datetime | None = None
    followers: Sequence[Object] = ()
    group_policies: Sequence[Object] = ()
    """Both are owned by pods that lead a replica."""

    def all(self, kind: Kind) -> list[Object]:
        return [obj for obj in self.owned if obj["kind"] == kind.name]

    def named(self, kind: Kind, name: str) -> Object | None:
        return next((obj for obj in self.all(kind) if obj["metadata"]["name"] == name), None)

    def of_stage(self, kind: Kind, stage: str) -> Object | None:
        return next((obj for obj in self.all(kind) if stage_of(obj) == stage), None)

    def deployment(self, stage: str) -> Object | None:
        return self.of_stage(DEPLOYMENT, stage)

    def autoscaler(self, deployment: str) -> Object | None:
        found = (obj for obj in self.autoscalers if obj["spec"]["scaleTargetRef"]["name"] == deployment)
        return next(found, None)

    def pods_of(self, stage: str) -> list[Object]:
        """Without those that are leaving."""
        pods = (pod for pod in self.pods if stage_of(pod) == stage and not has_ended(pod))
        return [pod for pod in pods if not is_leaving(pod)]

    def with_followers(self, pods: Sequence[Object]) -> list[Object]:
        followers = (pod for pod in self.followers if not is_leaving(pod) and not has_ended(pod))
        led = [each for each in followers if any(is_controlled_by(each, p["metadata"]["uid"]) for p in pods)]
        return [*pods, *led]

    def ready_pods(self, stage: str, revision: str | None = None) -> list[Object]:
        return [pod for pod in self.pods_of(stage) if is_ready(pod) and revision in (None, revision_of(pod))]

    def quota_refusal(self, deployment: Object) -> Object:
        """The condition by which its newest ReplicaSet says that a quota is full, or nothing."""
        newest = stage_of(deployment), revision_of(deployment)
        owners = (obj for obj in self.replica_sets if (stage_of(obj), revision_of(obj)) == newest)
        return next(filter(None, map(quota_refusal_of, owners)), {})

    def seconds_since(self, time: str | None) -> float:
        return (self.now - datetime.fromisoformat(time)).total_seconds() if self.now and time else 0

    def is_serving(self) -> bool:
        """Whether some gateway is ready, and can have a pod of each stage of its own graph."""
        return any(
            all(self._serves(stage, layout_of(pod)) for stage in stages_needed_by(pod))
            for pod in self.ready_pods(GATEWAY)
        )

    def _serves(self, stage: str, layout: str) -> bool:
        for service in self.all(SERVICE):
            if (stage_of(service), layout_of(service)) == (stage, layout):
                host, revision = selected_by(service)
                if self.ready_pods(host, revision) or self._wakes(host, revision):
                    return True
        return False

    def _wakes(self, stage: str, revision: str | None) -> bool:
        """It is at zero, or on its way up from there with nothing gone wrong."""
        deployment = self.deployment(stage)
        bounds = bounds_of(deployment)
        if not deployment or not bounds or bounds.least or revision not in (None, revision_of(deployment)):
            return False
        return self.was_ready or not replicas_of(deployment)

    def templates_in_use(self) -> Iterator[Object]:
        """Every pod that runs or drains, and every template from which one may yet be made."""
        yield from (pod for pod in self.pods if not has_ended(pod))
        yield from (obj["spec"]["template"] for obj in self.all(DEPLOYMENT))
        yield from (obj["spec"]["template"] for obj in self.replica_sets if obj["spec"].get("replicas"))

    def layouts_in_use(self) -> set[str]:
        return {layout_of(template) for template in self.templates_in_use() if stage_of(template) == GATEWAY}


def content_of(live: Object) -> Object:
    """What apply or a deletion can change."""
    metadata = live["metadata"]
    kept = {key: metadata.get(key) for key in ("uid", "labels", "ownerReferences", "deletionTimestamp")}
    annotations = {
        key: text for key, text in metadata.get("annotations", {}).items() if key != _ROLLOUT_COUNT
    }
    body = {key: value for key, value in live.items() if key not in ("apiVersion", "kind", "status")}
    return body | {"metadata": kept | {"annotations": annotations}}


def stage_of(obj: Object) -> str:
    return str(obj["metadata"].get("labels", {}).get(STAGE_LABEL, ""))


def revision_of(obj: Object) -> str:
    return str(obj["metadata"].get("labels", {}).get(REVISION_LABEL, ""))


def layout_of(obj: Object) -> str:
    """Of a gateway's pod, or of a stage's Service."""
    return str(obj["metadata"].get("labels", {}).get(LAYOUT_LABEL, ""))


def selected_by(service: Object) -> tuple[str, str | None]:
    """The stage whose pods it lists, and their revision if it takes only one."""
    selector = service["spec"].get("selector", {})
    return selector.get(STAGE_LABEL, ""), selector.get(REVISION_LABEL)


def replicas_of(deployment: Object) -> int:
    return int(deployment["spec"].get("replicas", 1))


def nodes_of(template: Object) -> int:
    return int(template["metadata"].get("annotations", {}).get(NODES_ANNOTATION, 1))


def stages_needed_by(template: Object) -> list[str]:
    return _listed(template, STAGES_ANNOTATION)


def stages_run_by(template: Object) -> list[str]:
    """In the order of their ports."""
    return [stage_of(template), *_listed(template, GUESTS_ANNOTATION)]


def _listed(template: Object, annotation: str) -> list[str]:
    names = template["metadata"].get("annotations", {}).get(annotation, "")
    return [name for name in names.split(",") if name]


def condition_of(obj: Object, kind: str) -> Object:
    conditions = (obj.get("status") or {}).get("conditions") or []
    return next((condition for condition in conditions if condition["type"] == kind), {})


def quota_refusal_of(owner: Object) -> Object:
    failure = condition_of(owner, "ReplicaFailure")
    return (
        failure if failure.get("status") == "True" and "exceeded quota" in failure.get("message", "") else {}
    )


def is_ready(pod: Object) -> bool:
    return condition_of(pod, "Ready").get("status") == "True"


def is_leaving(obj: Object) -> bool:
    return bool(obj["metadata"].get("deletionTimestamp"))


def is_controlled_by(obj: Object, uid: str) -> bool:
    return any(
        ref["uid"] == uid and ref.get("controller") for ref in obj["metadata"].get("ownerReferences", [])
    )


def has_ended(pod: Object) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
