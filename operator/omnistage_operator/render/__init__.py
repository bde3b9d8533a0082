"""The objects that a pipeline should have. Pure: nothing here reads a cluster, a clock or a file."""

from omnistage.spec.pipeline import OmniPipeline
from omnistage_operator.images import Images
from omnistage_operator.kinds import OWNED, Object, kind_of
from omnistage_operator.observed import Observed
from omnistage_operator.render.gateway import gateway_objects
from omnistage_operator.render.network import network_policies
from omnistage_operator.render.stage import stage_objects


def render(pipeline: OmniPipeline, observed: Observed, images: Images) -> list[Object]:
    """In the order to apply them: each after what it refers to."""
    stages = [obj for stage in pipeline.stages for obj in stage_objects(pipeline, stage, observed, images)]
    objects = stages + gateway_objects(pipeline, stages, observed, images)
    objects += network_policies(pipeline, "omnistage-system")
    return sorted(objects, key=lambda obj: OWNED.index(kind_of(obj)))
