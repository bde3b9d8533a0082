"""The ceilings that keep a pipeline's autoscalers within its `gpuBudget`, also while the operator is down."""

from collections.abc import Collection

from omnistage.spec.gpu_budget import Claim, split
from omnistage.spec.pipeline import OmniPipeline
from omnistage_operator.client.kinds import Object
from omnistage_operator.names import FOLLOWER_LABEL, object_name
from omnistage_operator.observed import Observed, has_ended, replicas_of, stage_of
from omnistage_operator.render.autoscaling import scale_down_seconds
from omnistage_operator.scaling.bounds import Share, bounds_of


def shares_of(pipeline: OmniPipeline, observed: Observed) -> dict[str, Share]:
    """Of the autoscaled stages on GPUs. A ceiling falls at once, and rises only into GPUs that are free."""
    if (budget := pipeline.spec.gpu_budget) is None:
        return {}
    stages = [stage for stage in pipeline.stages if stage.replica_gpus]
    scaled = {stage.name: stage.autoscaling for stage in stages if stage.autoscaling}
    claims = [Claim.of(stage) for stage in stages if stage.autoscaling]
    fixed = {stage.name: stage.replicas * stage.replica_gpus for stage in stages if not stage.autoscaling}
    total, before = budget - sum(fixed.values()), {name: _before(name, observed) for name in scaled}
    # As work, a split gives itself. After an edit of the budget or the stages, it gives its proportions.
    shares = split(
        total, claims, {name: observed.reports.shares.get(name, before[name][0]) for name in scaled}
    )
    ceilings = {c.stage: max(c.least, min(shares[c.stage], before[c.stage][1])) for c in claims}

    held = _held_by_pods(observed, {stage.gpu.resource for stage in stages if stage.gpu})
    for name, gpus in fixed.items():
        held[name] = max(held.get(name, 0), gpus)
    for claim in claims:
        most = max(ceilings[claim.stage], _may_reach(pipeline, claim.stage, observed))
        held[claim.stage] = max(held.get(claim.stage, 0), most * claim.gpus)
    for claim in claims:
        name = claim.stage
        room = (budget - sum(held.values()) + held[name]) // claim.gpus
        ceilings[name] = max(ceilings[name], min(shares[name], room))
        held[name] = max(held[name], ceilings[name] * claim.gpus)
    return {
        claim.stage: Share(
            total=total,
            gpus=claim.gpus,
            replicas=shares[claim.stage],
            ceiling=ceilings[claim.stage],
            hold=scale_down_seconds(scaled[claim.stage]),
        )
        for claim in claims
    }


def _before(stage: str, observed: Observed) -> tuple[int, int]:
    """Its share and its ceiling so far. Where the budget is new, both are the count."""
    live = observed.deployment(stage)
    if (bounds := bounds_of(live)) and bounds.share:
        return bounds.share.replicas, bounds.share.ceiling
    count = max(1, replicas_of(live)) if live else 1
    return count, count


def _may_reach(pipeline: OmniPipeline, stage: str, observed: Observed) -> int:
    """The count that it can have until its HPA is seen to have a lower ceiling, and to have followed it."""
    live, autoscaler = observed.deployment(stage), observed.autoscaler(object_name(pipeline.name, stage))
    return max(replicas_of(live) if live else 0, autoscaler["spec"]["maxReplicas"] if autoscaler else 0)


def _held_by_pods(observed: Observed, resources: Collection[str]) -> dict[str, int]:
    """Also by those that drain, and by those of a stage that was removed or has another size now."""
    held: dict[str, int] = {}
    for pod in (*observed.pods, *observed.followers):
        if not has_ended(pod):
            stage = stage_of(pod) or pod["metadata"]["labels"].get(FOLLOWER_LABEL, "")
            held[stage] = held.get(stage, 0) + _gpus_of(pod, resources)
    return held


def _gpus_of(pod: Object, resources: Collection[str]) -> int:
    limits = (container.get("resources", {}).get("limits", {}) for container in pod["spec"]["containers"])
    return sum(int(each[name]) for each in limits for name in resources if str(each.get(name)).isdecimal())
