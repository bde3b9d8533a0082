"""A pipeline's status, from what the cluster holds. Pure."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from omnistage.spec.base import GATEWAY
from omnistage.spec.fields.status import ConditionType, PipelineStatus
from omnistage_operator.client.kinds import DEPLOYMENT, SERVICE, Object
from omnistage_operator.names import object_name
from omnistage_operator.observed import (
    Observed,
    condition_of,
    layout_of,
    replicas_of,
    revision_of,
    stage_of,
    stages_run_by,
)
from omnistage_operator.scaling.bounds import bounds_of
from omnistage_operator.status.problems import Problem, eviction, pod_problem

_MAX_MESSAGE = 4000
_HPA_PATIENCE = 40
"""Seconds. An HPA asks every 15 s, and its first question comes before there is a pod to answer."""


class _Verdict(NamedTuple):
    holds: bool
    reason: str
    message: str


def status_of(
    document: Object, observed: Observed, refusal: Problem | None, now: str, provider_trouble: str = ""
) -> Object:
    """`refusal` is why the spec was not applied. Rows come from Deployments, so need no valid spec."""
    order = [stage.get("name") for stage in document["spec"].get("stages", [])]
    deployments = observed.all(DEPLOYMENT)
    # A stage that is moving into another's pod, or out of it, is in two Deployments for a while.
    by_stage = {row["name"]: row for obj in deployments for row in _rows(obj, observed, provider_trouble)}
    places = {name: place for place, name in enumerate(order)}
    rows = sorted(by_stage.values(), key=lambda row: (places.get(row["name"], len(order)), row["name"]))
    stages = [row for row in rows if row["name"] != GATEWAY]
    unsettled = sorted(stage_of(obj) for obj in deployments if not _is_rolled_out(obj, observed))
    leaving = len(observed.layouts_in_use() | {layout_of(obj) for obj in observed.all(SERVICE)} - {""}) > 1
    degraded = _degraded(rows, refusal)
    verdicts: dict[ConditionType, _Verdict] = {
        "Ready": _ready(rows, observed, refusal, degraded),
        "Progressing": _progressing(unsettled, leaving, refusal),
        "Degraded": degraded,
    }
    status: dict[str, Any] = {
        "observedGeneration": document["metadata"]["generation"],
        "conditions": [_condition(document, kind, verdict, now) for kind, verdict in verdicts.items()],
        "stages": stages,
        "readyStages": f"{sum(row['readyReplicas'] > 0 for row in stages)}/{len(stages) or len(order)}",
    }
    if gateway := next((row for row in rows if row["name"] == GATEWAY), None):
        status["gateway"] = gateway
    if limit := observed.reports.limit:
        status["bottleneck"] = {"stage": limit.stage, "message": limit.why}
    if runtime := (document.get("status") or {}).get("runtime"):
        status["runtime"] = runtime
    if service := observed.named(SERVICE, object_name(document["metadata"]["name"], GATEWAY)):
        status["url"] = _url(service)
    return PipelineStatus.model_validate(status).manifest()


def _rows(deployment: Object, observed: Observed, provider_trouble: str) -> Iterator[Object]:
    stage, revision = stage_of(deployment), revision_of(deployment)
    updated = [pod for pod in observed.pods_of(stage) if revision_of(pod) == revision]
    row = {
        "deployment": deployment["metadata"]["name"],
        "revision": revision,
        "replicas": replicas_of(deployment),
        "readyReplicas": len(observed.ready_pods(stage)),
        "updatedReplicas": len(updated),
    }
    strategy = deployment["spec"]["strategy"].get("rollingUpdate", {})
    has_old = len(observed.ready_pods(stage)) > len(observed.ready_pods(stage, revision))
    is_last_kept = has_old and replicas_of(deployment) == 1 and not strategy.get("maxUnavailable")
    # What is wrong with an old pod is no news once its replacement is on the way.
    problem = pod_problem(deployment, observed.with_followers(updated), is_last_kept and stage != GATEWAY)
    problem = problem or eviction(
        [p for p in observed.pods if (stage_of(p), revision_of(p)) == (stage, revision)]
    )
    if bounds := bounds_of(deployment):
        row |= {"minReplicas": bounds.least, "maxReplicas": bounds.most}
        row |= {"ceiling": bounds.ceiling} if bounds.share else {}
        if not problem and (cause := provider_trouble or _why_no_metrics(deployment, observed)):
            problem = Problem("MetricsMissing", f"it does not scale, since {cause}")
    for name in stages_run_by(deployment["spec"]["template"]):
        own: Object = {"name": name}
        if sleeping := observed.reports.sleeping.get(name):
            own["sleepingReplicas"] = sleeping
        if problem and name == stage:
            own |= {"reason": problem.reason, "message": problem.message}
        yield row | own


def _why_no_metrics(deployment: Object, observed: Observed) -> str | None:
    if not observed.ready_pods(GATEWAY):
        return None  # `Ready` has the greater news
    for stage in stages_run_by(deployment["spec"]["template"]):
        if cause := observed.reports.silent.get(stage):
            return f"{cause}; check that the operator can reach port 8000 of the pipeline's pods"
    active = condition_of(observed.autoscaler(deployment["metadata"]["name"]) or {}, "ScalingActive")
    if active.get("status") == "False" and active["reason"] != "ScalingDisabled":
        began = [active, *(condition_of(pod, "Ready") for pod in observed.ready_pods(GATEWAY))]
        if min(observed.seconds_since(each.get("lastTransitionTime")) for each in began) >= _HPA_PATIENCE:
            return f"its HPA gets no metric ({active.get('message')}); check the chart's autoscaling.provider"
    return None


def _is_rolled_out(deployment: Object, observed: Observed) -> bool:
    stage, wanted = stage_of(deployment), replicas_of(deployment)
    if deployment.get("status", {}).get("observedGeneration") != deployment["metadata"].get("generation"):
        return False
    return len(observed.ready_pods(stage, revision_of(deployment))) == len(observed.pods_of(stage)) == wanted


def _degraded(rows: list[Object], refusal: Problem | None) -> _Verdict:
    if refusal:
        return _Verdict(True, refusal.reason, refusal.message)
    if troubled := [row for row in rows if "reason" in row]:
        message = ". ".join(f"{_listed([row['name']])}: {row['message']}" for row in troubled)
        return _Verdict(True, troubled[0]["reason"], message)
    return _Verdict(False, "AsExpected", "nothing needs attention")


def _ready(rows: list[Object], observed: Observed, refusal: Problem | None, degraded: _Verdict) -> _Verdict:
    is_lost = any(
        row.get("reason") not in (None, "MetricsMissing") and not row["readyReplicas"] for row in rows
    )
    if replace(observed, was_ready=observed.was_ready and not is_lost).is_serving():
        if refusal:
            message = f"the previous spec still serves; this one was not applied: {refusal.message}"
            return _Verdict(True, "ServingPreviousSpec", message)
        return _Verdict(
            True, "Serving", "a gateway is ready, and each of its stages is ready or wakes on demand"
        )
    if degraded.holds and degraded.reason != "MetricsMissing":
        return _Verdict(False, degraded.reason, degraded.message)
    if stopped := [row["name"] for row in rows if not row["replicas"] and "minReplicas" not in row]:
        return _Verdict(False, "ScaledToZero", f"no replicas for {_listed(stopped)}; raise `replicas`")
    waiting = [row["name"] for row in rows if not row["readyReplicas"]] or [GATEWAY]
    return _Verdict(False, "Starting", f"waiting for {_listed(waiting)}; a model can take minutes to load")


def _progressing(unsettled: list[str], leaving: bool, refusal: Problem | None) -> _Verdict:
    if refusal:
        return _Verdict(False, "Blocked", "the spec cannot be applied; see the Degraded condition")
    if unsettled:
        return _Verdict(True, "RollingOut", f"waiting for the pods of {_listed(unsettled)}")
    if leaving:
        return _Verdict(True, "Pruning", "keeping the old revision until its gateways have left")
    return _Verdict(False, "Complete", "every pod runs the spec")


def _condition(document: Object, kind: ConditionType, verdict: _Verdict, now: str) -> Object:
    before, status = condition_of(document, kind), str(verdict.holds)
    return {
        "type": kind,
        "status": status,
        "reason": verdict.reason,
        "message": verdict.message[:_MAX_MESSAGE],
        "observedGeneration": document["metadata"]["generation"],
        "lastTransitionTime": before["lastTransitionTime"] if before.get("status") == status else now,
    }


def _listed(names: list[str]) -> str:
    return ", ".join("the gateway" if name == GATEWAY else f"stage {name!r}" for name in names)


def _url(service: Object) -> str:
    metadata = service["metadata"]
    return f"http://{metadata['name']}.{metadata['namespace']}.svc:{service['spec']['ports'][0]['port']}/v1"
