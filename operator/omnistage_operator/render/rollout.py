"""How many of a Deployment's pods may be extra, or away."""

from omnistage.spec.fields.scaling import Rollout, is_none, pods_in
from omnistage.spec.merge import merge
from omnistage.spec.pipeline import Gateway, OmniPipeline
from omnistage.spec.stage import Stage
from omnistage_operator.client.kinds import DISRUPTION_BUDGET, Object
from omnistage_operator.names import QUOTA_ANNOTATION, digest, stage_labels
from omnistage_operator.observed import Observed, condition_of, replicas_of, revision_of, stage_of
from omnistage_operator.render.objects import owned
from omnistage_operator.status.problems import lacks_room, problems_of

_NEVER = 2**31 - 1


def with_strategy(deployment: Object, rollout: Rollout | None, is_held: bool, observed: Observed) -> Object:
    """Surge first: a revision that never gets ready then takes nothing from the one that serves."""
    rollout = rollout or Rollout()
    unavailable: int | str = 0
    if is_none(rollout.max_surge) and not is_held:
        unavailable = rollout.max_unavailable or 1
    elif must_make_room(deployment, rollout.wait_seconds, observed):
        replicas = wanted_replicas(deployment, observed)
        allowed = min(1, replicas - 1) if rollout.max_unavailable is None else rollout.max_unavailable
        unavailable = max(0, pods_in(allowed, replicas))
    rolling = {"maxSurge": "100%" if is_held else rollout.max_surge, "maxUnavailable": unavailable}
    spec: Object = {"strategy": {"type": "RollingUpdate", "rollingUpdate": rolling}}
    # An old pod goes when a new one has been ready for `minReadySeconds`. So both sets stay, in full.
    spec |= {"minReadySeconds": _NEVER - 1, "progressDeadlineSeconds": _NEVER} if is_held else {}
    merged: Object = merge(deployment, {"spec": spec} | _quota_mark(deployment, observed))
    return merged


def wanted_replicas(deployment: Object, observed: Observed) -> int:
    """Of a rendered Deployment, which leaves the count out if an HPA has it."""
    live = observed.deployment(stage_of(deployment))
    return replicas_of(live if live and "replicas" not in deployment["spec"] else deployment)


def must_make_room(deployment: Object, wait_seconds: int, observed: Observed) -> bool:
    """From when a new pod has waited in vain for a node or a quota, until the last old pod has gone."""
    stage, revision = stage_of(deployment), revision_of(deployment)
    live, pods = observed.deployment(stage), observed.pods_of(stage)
    if not live or revision_of(live) != revision or all(revision_of(pod) == revision for pod in pods):
        return False
    if not is_none(live["spec"]["strategy"].get("rollingUpdate", {}).get("maxUnavailable", 0)):
        return True
    waits = [
        condition_of(pod, "PodScheduled")
        for pod in observed.with_followers(pods)
        if revision_of(pod) == revision and lacks_room(pod)
    ]
    waits += filter(None, [observed.quota_refusal(deployment)])
    return any(observed.seconds_since(wait.get("lastTransitionTime")) >= wait_seconds for wait in waits)


def _quota_mark(deployment: Object, observed: Observed) -> Object:
    """A refused ReplicaSet backs off for up to 17 minutes, and no quota that frees up wakes it.

    A change of its Deployment's annotations does, since they are copied to it.
    """
    if not observed.quota_refusal(deployment):
        return {}
    mark = digest([quota.get("status") for quota in observed.quotas])
    return {"metadata": {"annotations": {QUOTA_ANNOTATION: mark}}}


def disruption_budget(
    pipeline: OmniPipeline, stage: str, fields: Stage | Gateway, observed: Observed
) -> Object:
    """By default one pod at a time, even the only one. A replacement that cannot run holds up no drain."""
    rollout = fields.rollout if isinstance(fields, Stage) else Rollout()
    is_stuck = any(
        observed.seconds_since(pod["metadata"].get("creationTimestamp")) >= rollout.wait_seconds
        and any(problems_of(pod))
        for pod in observed.with_followers(observed.pods_of(stage))
    )
    budget = fields.disruption_budget
    spec = {
        "selector": {"matchLabels": stage_labels(pipeline.name, stage)},
        **(budget.manifest() if budget else {"maxUnavailable": "100%" if is_stuck else 1}),
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return owned(DISRUPTION_BUDGET, pipeline, stage, spec=spec)
