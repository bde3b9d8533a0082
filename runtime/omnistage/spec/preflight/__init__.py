"""What would stop a valid pipeline's pods at start, as far as its file shows.

Only `omnistage validate` asks. The operator must go on accepting what it has accepted, and an image may be
newer than these tables.
"""

from collections.abc import Iterator
from dataclasses import replace

from omnistage.spec.faults import Fault
from omnistage.spec.pipeline import OmniPipeline
from omnistage.spec.preflight.pod_templates import template_faults
from omnistage.spec.preflight.surroundings import Surroundings


def preflight(pipeline: OmniPipeline, surroundings: Surroundings) -> Iterator[Fault]:
    spec = pipeline.spec
    yield from template_faults(spec.gateway, ("spec", "gateway"), "gateway")
    yield from template_faults(spec.stage_defaults, ("spec", "stageDefaults"), "worker")
    for index, (written, stage) in enumerate(zip(spec.stages, pipeline.stages, strict=False)):
        at = ("spec", "stages", index)
        yield from template_faults(written, at, "worker", spec.stage_defaults)
        for fault in stage.source.preflight(stage, pipeline, surroundings):
            yield replace(fault, path=(*at, *fault.path))
