"""What there is to scale in a pipeline, and whom to ask about it."""

from dataclasses import dataclass, field
from typing import Self

from omnistage_operator.client.kinds import DEPLOYMENT, SERVICE, Object
from omnistage_operator.observed import Observed, replicas_of, revision_of, stage_of, stages_run_by
from omnistage_operator.scaling.bounds import Bounds, Share, bounds_of
from omnistage_operator.scaling.depth import Source, sources_in


@dataclass(frozen=True)
class Workload:
    deployment: Object
    """Only what names it."""
    stages: list[str]
    replicas: int
    bounds: Bounds | None
    is_rolling: bool

    @property
    def name(self) -> str:
        return self.stages[0]

    @property
    def share(self) -> Share | None:
        return self.bounds.share if self.bounds else None

    @property
    def may_stop(self) -> bool:
        return self.bounds is not None and not self.bounds.least


@dataclass(frozen=True)
class Fleet:
    workloads: list[Workload] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    authorities: dict[tuple[str, int], str] = field(default_factory=dict)
    """By stage and port, a headless Service's name. Istio's sidecar uses mTLS only if `Host` is one."""

    @classmethod
    def of(cls, observed: Observed) -> Self:
        workloads = []
        for obj in observed.all(DEPLOYMENT):
            metadata = {key: obj["metadata"][key] for key in ("name", "namespace")}
            workloads.append(
                Workload(
                    {"kind": DEPLOYMENT.name, "metadata": metadata},
                    stages_run_by(obj["spec"]["template"]),
                    replicas_of(obj),
                    bounds_of(obj),
                    any(revision_of(pod) != revision_of(obj) for pod in observed.pods_of(stage_of(obj))),
                )
            )
        authorities = {
            (stage_of(obj), port["port"]): f"{obj['metadata']['name']}.{obj['metadata']['namespace']}.svc"
            for obj in observed.all(SERVICE)
            if obj["spec"].get("clusterIP") == "None"
            for port in obj["spec"].get("ports", [])
        }
        return cls(workloads, sources_in(observed.pods), authorities)

    @property
    def stages(self) -> list[str]:
        return [stage for workload in self.workloads for stage in workload.stages]

    @property
    def conducted(self) -> dict[str, list[str]]:
        return {
            stage: w.bounds.conductors + w.bounds.callers
            for w in self.workloads
            if w.bounds
            for stage in w.stages
        }
