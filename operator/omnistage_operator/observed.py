"""What the cluster holds of one pipeline, and the questions that are asked of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from omnistage.spec.base import GATEWAY, REVISION_LABEL, STAGE_LABEL
from omnistage_operator.kinds import DEPLOYMENT, Kind, Object
from omnistage_operator.names import STAGES_ANNOTATION


@dataclass(frozen=True)
class Observed:
    owned: Sequence[Object] = ()
    """Objects that the pipeline controls."""
    replica_sets: Sequence[Object] = ()
    pods: Sequence[Object] = ()
    code: Mapping[str, Object] = field(default_factory=dict)
    """The user's ConfigMaps that `python.configMapRef` names."""

    def all(self, kind: Kind) -> list[Object]:
        return [obj for obj in self.owned if obj["kind"] == kind.name]

    def named(self, kind: Kind, name: str) -> Object | None:
        return next((obj for obj in self.all(kind) if obj["metadata"]["name"] == name), None)

    def deployment(self, stage: str) -> Object | None:
        return next((obj for obj in self.all(DEPLOYMENT) if stage_of(obj) == stage), None)

    def pods_of(self, stage: str) -> list[Object]:
        """Without those that are leaving."""
        pods = (pod for pod in self.pods if stage_of(pod) == stage and not _has_ended(pod))
        return [pod for pod in pods if not pod["metadata"].get("deletionTimestamp")]

    def ready_pods(self, stage: str, revision: str | None = None) -> list[Object]:
        return [pod for pod in self.pods_of(stage) if is_ready(pod) and revision in (None, revision_of(pod))]

    def is_serving(self) -> bool:
        """Whether some gateway is ready, and has a ready pod for each stage of its own graph."""
        return any(all(map(self.ready_pods, stages_needed_by(pod))) for pod in self.ready_pods(GATEWAY))

    def templates_in_use(self) -> Iterator[Object]:
        """Every pod that runs or drains, and every template from which one may yet be made."""
        yield from (pod for pod in self.pods if not _has_ended(pod))
        yield from (obj["spec"]["template"] for obj in self.all(DEPLOYMENT))
        yield from (obj["spec"]["template"] for obj in self.replica_sets if obj["spec"].get("replicas"))


def stage_of(obj: Object) -> str:
    return str(obj["metadata"].get("labels", {}).get(STAGE_LABEL, ""))


def revision_of(obj: Object) -> str:
    return str(obj["metadata"].get("labels", {}).get(REVISION_LABEL, ""))


def stages_needed_by(template: Object) -> list[str]:
    names = template["metadata"].get("annotations", {}).get(STAGES_ANNOTATION, "")
    return [name for name in names.split(",") if name]


def condition_of(obj: Object, kind: str) -> Object:
    conditions = (obj.get("status") or {}).get("conditions") or []
    return next((condition for condition in conditions if condition["type"] == kind), {})


def is_ready(pod: Object) -> bool:
    return condition_of(pod, "Ready").get("status") == "True"


def is_controlled_by(obj: Object, uid: str) -> bool:
    return any(
        ref["uid"] == uid and ref.get("controller") for ref in obj["metadata"].get("ownerReferences", [])
    )


def _has_ended(pod: Object) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
