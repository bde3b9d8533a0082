"""Who sets a Deployment's count: we do, or an HPA of ours, or one of KEDA's."""

from collections.abc import Sequence

from omnistage.spec.base import GATEWAY
from omnistage.spec.fields.scaling import Autoscaling
from omnistage.spec.merge import merge
from omnistage.spec.pipeline import Gateway, OmniPipeline
from omnistage.spec.stage import Stage
from omnistage_operator.client.kinds import AUTOSCALER, DEPLOYMENT, SCALED_OBJECT, Object
from omnistage_operator.installation import Installation
from omnistage_operator.names import PIPELINE_ANNOTATION, object_name, pipeline_label
from omnistage_operator.observed import Observed, replicas_of, stage_of
from omnistage_operator.render.objects import owned
from omnistage_operator.scaling.bounds import BOUNDS_ANNOTATION, METRIC, UTILISATION, Bounds, Share, bounds_of

_GATEWAY_TARGET = 100.0
_SCALE_DOWN_SECONDS = 600
_HPA_SCALE_DOWN_SECONDS = 300
# A queue goes on growing while a model loads, so growth is paced; and what took minutes to load is kept long.
_BEHAVIOR = {
    "scaleUp": {
        "stabilizationWindowSeconds": 0,
        "policies": [
            {"type": "Pods", "value": 4, "periodSeconds": 60},
            {"type": "Percent", "value": 100, "periodSeconds": 60},
        ],
    },
    "scaleDown": {
        "stabilizationWindowSeconds": _SCALE_DOWN_SECONDS,
        "policies": [
            {"type": "Pods", "value": 1, "periodSeconds": 60},
            {"type": "Percent", "value": 25, "periodSeconds": 60},
        ],
    },
}


def with_count(
    pipeline: OmniPipeline,
    deployment: Object,
    fields: Stage | Gateway,
    mates: Sequence[Stage],
    observed: Observed,
    installation: Installation,
    share: Share | None = None,
) -> list[Object]:
    """The Deployment, and its autoscaler if it has one. `mates` are the stages in its pods."""
    if not (scaling := fields.autoscaling):
        return [merge(deployment, {"spec": {"replicas": fields.replicas}})]
    stage, live = stage_of(deployment), observed.deployment(stage_of(deployment))
    targets = {mate.name: _target(mate, bounds_of(live), observed) for mate in mates}
    if scaling.target_queue_depth or stage == GATEWAY:
        targets[stage] = scaling.target_queue_depth or _GATEWAY_TARGET
    graph = pipeline.graph
    bounds = Bounds(
        least=max(1, scaling.min_replicas) if scaling.sleeps else scaling.min_replicas,
        most=scaling.max_replicas,
        idle=scaling.idle_seconds,
        targets=targets,
        conductors=sorted(set(map(graph.node_of, targets)) - set(targets)),
        callers=sorted({caller for name in targets for caller in graph.callers_of(name)}),
        share=share,
    )
    deployment = merge(
        deployment,
        {"metadata": {"annotations": {BOUNDS_ANNOTATION: bounds.model_dump_json(exclude_none=True)}}},
    )
    if pipeline.metadata.uid and (count := _first_count(deployment, bounds, observed, installation)):
        deployment = merge(deployment, {"spec": {"replicas": count}})
    if installation.provider != "keda":
        return [deployment, _autoscaler(pipeline, deployment, scaling, bounds)]
    if not installation.has_keda:
        return [deployment]  # the status says what is missing
    return [deployment, _scaled_object(pipeline, deployment, scaling, bounds, installation)]


def scale_down_seconds(scaling: Autoscaling) -> int:
    if not (rules := scaling.behavior.scale_down):
        return _SCALE_DOWN_SECONDS
    seconds = rules.stabilization_window_seconds
    return _HPA_SCALE_DOWN_SECONDS if seconds is None else seconds


def _target(stage: Stage, before: Bounds | None, observed: Observed) -> float:
    capacity = stage.max_concurrency or observed.reports.capacity.get(stage.name)
    if not capacity and before and stage.name in before.targets:
        return before.targets[stage.name]
    return round(UTILISATION * (capacity or stage.source.likely_capacity), 3)


def _first_count(
    deployment: Object, bounds: Bounds, observed: Observed, installation: Installation
) -> int | None:
    """We set an autoscaled count only where no HPA would: on a new Deployment, and on one that is at zero."""
    if live := observed.deployment(stage_of(deployment)):
        is_ours_to_start = not replicas_of(live) and installation.provider != "keda"
        return bounds.least if is_ours_to_start else None
    autoscaler = observed.autoscaler(deployment["metadata"]["name"]) or {}
    before: int = autoscaler.get("status", {}).get("desiredReplicas", 0)
    count = min(max(before, bounds.least), bounds.ceiling)
    return count if count > 1 else None


def _autoscaler(pipeline: OmniPipeline, deployment: Object, scaling: Autoscaling, bounds: Bounds) -> Object:
    metrics = []
    for stage, target in bounds.targets.items():
        selector = {"matchLabels": {"pipeline": pipeline_label(pipeline.name), "stage": stage}}
        amount = str(int(target)) if target == int(target) else f"{round(target * 1000)}m"
        external = {
            "metric": {"name": METRIC, "selector": selector},
            "target": {"type": "AverageValue", "averageValue": amount},
        }
        metrics.append({"type": "External", "external": external})
    spec = {
        "scaleTargetRef": _reference(deployment),
        "minReplicas": max(1, bounds.least),  # zero is the operator's job
        "maxReplicas": bounds.ceiling,
        "metrics": metrics,
        "behavior": _BEHAVIOR | scaling.behavior.manifest(),
    }
    return owned(AUTOSCALER, pipeline, stage_of(deployment), spec=spec)


def _scaled_object(
    pipeline: OmniPipeline,
    deployment: Object,
    scaling: Autoscaling,
    bounds: Bounds,
    installation: Installation,
) -> Object:
    def trigger(stage: str, value: str, target: float) -> Object:
        url = f"{installation.url}/load/{pipeline.metadata.namespace or 'default'}/{pipeline.name}/{stage}"
        metadata = {"url": url, "valueLocation": value, "targetValue": f"{target:f}".rstrip("0").rstrip(".")}
        return {"type": "metrics-api", "metricType": "AverageValue", "metadata": metadata}

    stage = stage_of(deployment)
    triggers = [trigger(name, "queueDepth", target) for name, target in bounds.targets.items()]
    name = object_name(pipeline.name, f"{stage}-keda")  # KEDA's own choice could be too long
    behavior = _BEHAVIOR | scaling.behavior.manifest()
    spec: Object = {
        "scaleTargetRef": _reference(deployment),
        "minReplicaCount": bounds.least,
        "maxReplicaCount": bounds.ceiling,
        "advanced": {"horizontalPodAutoscalerConfig": {"name": name, "behavior": behavior}},
    }
    if not bounds.least:
        # KEDA does the waking and the stopping, since the user's triggers have a say in it too.
        triggers.append(trigger(stage, "wanted", 1))
        spec |= {"pollingInterval": 1, "cooldownPeriod": 5}
    scaled = owned(SCALED_OBJECT, pipeline, stage, spec=spec | {"triggers": triggers + scaling.triggers})
    scaled["metadata"]["annotations"] = {PIPELINE_ANNOTATION: pipeline.name}  # KEDA copies it to its HPA
    return scaled


def _reference(deployment: Object) -> Object:
    return {
        "apiVersion": DEPLOYMENT.api_version,
        "kind": DEPLOYMENT.name,
        "name": deployment["metadata"]["name"],
    }
