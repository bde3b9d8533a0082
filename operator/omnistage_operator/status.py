"""A pipeline's status, from what the cluster holds. Pure."""

from typing import Any, NamedTuple

from omnistage.spec.base import GATEWAY
from omnistage.spec.status import ConditionType, PipelineStatus
from omnistage_operator.kinds import DEPLOYMENT, SERVICE, Object
from omnistage_operator.observed import Observed, condition_of, revision_of, stage_of
from omnistage_operator.problems import Problem, pod_problem

_MAX_MESSAGE = 4000


class _Verdict(NamedTuple):
    holds: bool
    reason: str
    message: str


def status_of(document: Object, observed: Observed, refusal: Problem | None, now: str) -> Object:
    """`refusal` is why the spec was not applied. Rows come from Deployments, so need no valid spec."""
    order = [stage.get("name") for stage in document["spec"].get("stages", [])]
    deployments = sorted(
        observed.all(DEPLOYMENT),
        key=lambda obj: (order.index(stage_of(obj)) if stage_of(obj) in order else len(order), stage_of(obj)),
    )
    rows = [_row(deployment, observed) for deployment in deployments]
    stages = [row for row in rows if row["name"] != GATEWAY]
    unsettled = [stage_of(obj) for obj in deployments if not _is_rolled_out(obj, observed)]
    leaving = [row["name"] for row in stages if row["name"] not in order]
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
    if service := next((obj for obj in observed.all(SERVICE) if stage_of(obj) == GATEWAY), None):
        status["url"] = _url(service)
    return PipelineStatus.model_validate(status).manifest()


def _row(deployment: Object, observed: Observed) -> Object:
    stage, revision = stage_of(deployment), revision_of(deployment)
    pods = observed.pods_of(stage)
    updated = [pod for pod in pods if revision_of(pod) == revision]
    row = {
        "name": stage,
        "deployment": deployment["metadata"]["name"],
        "revision": revision,
        "replicas": deployment["spec"]["replicas"],
        "readyReplicas": len(observed.ready_pods(stage)),
        "updatedReplicas": len(updated),
    }
    # What is wrong with an old pod is no news once its replacement is on the way.
    if problem := pod_problem(deployment, updated):
        row |= {"reason": problem.reason, "message": problem.message}
    return row


def _is_rolled_out(deployment: Object, observed: Observed) -> bool:
    stage, wanted = stage_of(deployment), deployment["spec"]["replicas"]
    if deployment.get("status", {}).get("observedGeneration") != deployment["metadata"].get("generation"):
        return False
    return bool(
        len(observed.ready_pods(stage, revision_of(deployment))) == len(observed.pods_of(stage)) == wanted
    )


def _degraded(rows: list[Object], refusal: Problem | None) -> _Verdict:
    if refusal:
        return _Verdict(True, refusal.reason, refusal.message)
    if troubled := [row for row in rows if "reason" in row]:
        message = ". ".join(f"{_listed([row['name']])}: {row['message']}" for row in troubled)
        return _Verdict(True, troubled[0]["reason"], message)
    return _Verdict(False, "AsExpected", "nothing needs attention")


def _ready(rows: list[Object], observed: Observed, refusal: Problem | None, degraded: _Verdict) -> _Verdict:
    if observed.is_serving():
        if refusal:
            message = f"the previous spec still serves; this one was not applied: {refusal.message}"
            return _Verdict(True, "ServingPreviousSpec", message)
        return _Verdict(True, "Serving", "the gateway and every stage that it routes to have a ready pod")
    if degraded.holds:
        return _Verdict(False, degraded.reason, degraded.message)
    if stopped := [row["name"] for row in rows if not row["replicas"]]:
        return _Verdict(False, "ScaledToZero", f"no replicas for {_listed(stopped)}; raise `replicas`")
    waiting = [row["name"] for row in rows if not row["readyReplicas"]] or [GATEWAY]
    return _Verdict(False, "Starting", f"waiting for {_listed(waiting)}; a model can take minutes to load")


def _progressing(unsettled: list[str], leaving: list[str], refusal: Problem | None) -> _Verdict:
    if refusal:
        return _Verdict(False, "Blocked", "the spec cannot be applied; see the Degraded condition")
    if unsettled:
        return _Verdict(True, "RollingOut", f"waiting for the pods of {_listed(unsettled)}")
    if leaving:
        return _Verdict(True, "Pruning", f"keeping {_listed(leaving)} until the old gateways have left")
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
