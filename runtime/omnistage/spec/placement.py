"""What follows from `colocateWith`, `gpu`, `nodes` and `autoscaling` for the stages that they touch."""

from omnistage.spec.stage import Stage

POD_FIELDS = (
    "replicas",
    "autoscaling",
    "rollout",
    "gpu",
    "image",
    "resources",
    "podTemplate",
    "disruptionBudget",
)
"""A colocated stage has these from the stage whose pod it runs in."""


def placed(stages: list[Stage]) -> list[Stage]:
    hosts = {stage.name: stage for stage in stages}
    return [_placed(stage, hosts.get(stage.colocate_with or "", stage).pod_mates(stages)) for stage in stages]


def _placed(stage: Stage, mates: list[Stage]) -> Stage:
    host, fields = mates[0], stage.manifest()
    if host is not stage:
        fields = {key: value for key, value in fields.items() if key not in POD_FIELDS}
        fields |= {key: value for key, value in host.manifest().items() if key in POD_FIELDS}
    if host.autoscaling:  # the count where nothing scales, as under `omnistage up`
        fields["replicas"] = max(1, host.autoscaling.min_replicas)
    if stage.nodes > 1:
        fields[stage.engine] |= stage.source.on_nodes(stage)
    elif host.gpu:
        fields[stage.engine] |= stage.source.on_gpus(stage, mates)
    return Stage.model_validate(fields)
