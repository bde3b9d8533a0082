"""The objects that a pipeline should have. Pure: nothing here reads a cluster, a clock or a file."""

from omnistage.spec.base import GATEWAY
from omnistage.spec.pipeline import OmniPipeline
from omnistage_operator.client.kinds import OWNED, Object, kind_of
from omnistage_operator.images import Images
from omnistage_operator.installation import Installation
from omnistage_operator.observed import Observed, revision_of
from omnistage_operator.render.autoscaling import with_count
from omnistage_operator.render.gateway import gateway_objects
from omnistage_operator.render.gpu_budget import shares_of
from omnistage_operator.render.groups import followers_budget
from omnistage_operator.render.layout import held_services, is_held, layout_for, stage_services
from omnistage_operator.render.network import network_policies
from omnistage_operator.render.rollout import disruption_budget, wanted_replicas, with_strategy
from omnistage_operator.render.stage import stage_objects

_USUAL = Installation()


def render(
    pipeline: OmniPipeline, observed: Observed, images: Images, installation: Installation = _USUAL
) -> list[Object]:
    """In the order to apply them: each after what it refers to."""
    images, layout = images.of(pipeline), layout_for(pipeline)
    objects: list[Object] = []
    workloads = []
    for host in pipeline.stages:
        if not host.colocate_with:
            mates = host.pod_mates(pipeline.stages)
            deployment, needed = stage_objects(pipeline, mates, layout, observed, images, installation)
            workloads.append((mates, deployment))
            objects += needed
    revisions = {mates[0].name: revision_of(deployment) for mates, deployment in workloads}
    held = held_services(pipeline, layout, revisions, observed)
    objects += held  # before the Services that they take over from
    shares = shares_of(pipeline, observed)
    for mates, deployment in workloads:
        host = mates[0]
        objects += stage_services(pipeline, mates, layout, revisions[host.name], observed)
        deployment, *autoscalers = with_count(
            pipeline, deployment, host, mates, observed, installation, shares.get(host.name)
        )
        deployment = with_strategy(deployment, host.rollout, is_held(deployment, held, layout), observed)
        budget = disruption_budget(pipeline, host.name, host, observed)
        objects += [deployment, *autoscalers, budget]
        if host.nodes > 1:
            replicas = wanted_replicas(deployment, observed)
            objects.append(followers_budget(pipeline, host.name, host.nodes, replicas, budget))

    deployment, needed = gateway_objects(pipeline, layout, objects, observed, images, installation)
    deployment, *autoscalers = with_count(pipeline, deployment, pipeline.gateway, [], observed, installation)
    objects += [*needed, with_strategy(deployment, None, False, observed), *autoscalers]
    objects.append(disruption_budget(pipeline, GATEWAY, pipeline.gateway, observed))
    objects += network_policies(pipeline, installation.namespace, bool(held), observed)
    return sorted(objects, key=lambda obj: OWNED.index(kind_of(obj)))
