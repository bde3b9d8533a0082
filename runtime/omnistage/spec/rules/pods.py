"""The rules for how many pods run, and for what runs in each."""

from collections.abc import Iterator

from omnistage.spec.faults import Fault, Path, suggest
from omnistage.spec.fields.scaling import is_none
from omnistage.spec.gpu_budget import Claim, in_gpus
from omnistage.spec.pipeline import Gateway, OmniPipeline
from omnistage.spec.placement import POD_FIELDS
from omnistage.spec.stage import Stage, StageDefaults, image_owner


def pod_faults(pipeline: OmniPipeline) -> Iterator[Fault]:
    spec = pipeline.spec
    yield from _count_faults(spec.gateway, ("spec", "gateway"))
    yield from _count_faults(spec.stage_defaults, ("spec", "stageDefaults"))
    if spec.gateway.autoscaling and not spec.gateway.autoscaling.min_replicas:
        path = ("spec", "gateway", "autoscaling", "minReplicas")
        yield Fault(path, "must be at least 1: the gateway holds the requests that wake the stages")
    if spec.gateway.autoscaling and spec.gateway.autoscaling.sleeps:
        yield Fault(("spec", "gateway", "autoscaling", "idleAction"), "only a stage can sleep; remove it")
    yield from _budget_faults(pipeline)
    for index, (written, stage) in enumerate(zip(spec.stages, pipeline.stages, strict=False)):
        at: Path = ("spec", "stages", index)
        yield from _count_faults(written, at)
        if stage.nodes > 1:
            yield from _node_faults(stage, pipeline, (*at, "nodes"))
        if stage.colocate_with:
            yield from _guest_faults(written, stage, pipeline, at)
            continue
        if is_none(stage.rollout.max_surge) and is_none(stage.rollout.max_unavailable or 0):
            yield Fault((*at, "rollout"), "with no surge, an old pod must go first; set maxUnavailable: 1")
        mates = stage.pod_mates(pipeline.stages)
        if stage.autoscaling and stage.autoscaling.sleeps and not any(s.source.can_sleep for s in mates):
            message = f"a `{stage.engine}` stage cannot sleep; set `idleAction: stop` for it"
            yield Fault((*at, "autoscaling", "idleAction"), message)


def _budget_faults(pipeline: OmniPipeline) -> Iterator[Fault]:
    if (budget := pipeline.spec.gpu_budget) is None:
        return
    claims = [Claim.of(stage) for stage in pipeline.stages if stage.replica_gpus]
    if not claims:
        yield Fault(("spec", "gpuBudget"), "no stage has a `gpu`; give them one, or remove the budget")
    elif (least := sum(claim.least * claim.gpus for claim in claims)) > budget:
        listed = ", ".join(f"{claim.stage} {claim.least * claim.gpus}" for claim in claims)
        message = (
            f"the stages need {in_gpus(least)} at the least ({listed}); raise it, or lower their replicas"
        )
        yield Fault(("spec", "gpuBudget"), message)


def _count_faults(fields: StageDefaults | Gateway, at: Path) -> Iterator[Fault]:
    if not (scaling := fields.autoscaling):
        return
    if "replicas" in fields.model_fields_set:
        yield Fault((*at, "replicas"), "set `replicas` or `autoscaling`, not both")
    if scaling.min_replicas > scaling.max_replicas:
        message = f"{scaling.max_replicas} is below minReplicas, which is {scaling.min_replicas}"
        yield Fault((*at, "autoscaling", "maxReplicas"), message)
    for place, trigger in enumerate(scaling.triggers):
        if not isinstance(trigger.get("type"), str) or not isinstance(trigger.get("metadata"), dict):
            yield Fault((*at, "autoscaling", "triggers", place), "a trigger needs a `type` and `metadata`")


def _node_faults(stage: Stage, pipeline: OmniPipeline, at: Path) -> Iterator[Fault]:
    if not stage.source.spans_nodes:
        yield Fault(at, "this stage runs in one pod; for more of it, set `replicas`")
    elif stage.colocate_with or len(stage.pod_mates(pipeline.stages)) > 1:
        yield Fault(at, "a replica of several pods shares none with another stage; remove `colocateWith`")
    elif pipeline.spec.encryption:
        yield Fault(at, "an engine's ranks talk in the clear, which `encryption: true` forbids; remove one")


def _guest_faults(written: Stage, guest: Stage, pipeline: OmniPipeline, at: Path) -> Iterator[Fault]:
    others = {stage.name: stage for stage in pipeline.stages if stage is not guest}
    path, name = (*at, "colocateWith"), str(guest.colocate_with)
    if name == guest.name:
        yield Fault(path, "name another stage, in whose pod this one will run")
    elif not (host := others.get(name)):
        yield Fault(path, f"unknown stage {name!r}; {suggest(name, others)}")
    elif host.colocate_with:
        yield Fault(
            path, f"stage {name!r} runs in the pod of {host.colocate_with!r}; name a stage with its own"
        )
    else:
        own, hosts = written.manifest(), host.manifest()
        for field in POD_FIELDS:
            if field in own and own[field] != hosts.get(field):
                yield Fault((*at, field), f"this stage runs in the pod of {name!r}; set `{field}` there")
        mates = host.pod_mates(pipeline.stages)
        earlier = mates[: mates.index(guest)]
        if not host.image and not image_owner([*earlier, guest]):
            engines = {stage.engine for stage in (*earlier, guest) if stage.source.modules}
            message = (
                f"none of our images has {' and '.join(sorted(engines))}; give {name!r} an `image` that has"
            )
            yield Fault(path, message)
        taken = {variable.name: variable for stage in earlier for variable in stage.env}
        for variable in guest.env:
            if taken.get(variable.name, variable) != variable:
                message = f"{variable.name} has another value in the pod of {name!r}; its stages share one"
                yield Fault((*at, "env"), message)
