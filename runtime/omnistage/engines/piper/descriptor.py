"""A stage's `piper` field, and what follows from it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pydantic import Field

from omnistage.spec.descriptor import Source
from omnistage.spec.faults import Fault

if TYPE_CHECKING:
    from omnistage.engine import Engine
    from omnistage.engines.context import EngineContext
    from omnistage.spec.graph import Role
    from omnistage.spec.pipeline import OmniPipeline
    from omnistage.spec.preflight.surroundings import Surroundings
    from omnistage.spec.stage import Stage


class PiperSource(Source):
    """A Piper voice, which speaks text a sentence at a time."""

    voice: str = Field(min_length=1, max_length=1024)
    """A voice of rhasspy/piper-voices, such as `en_US-ljspeech-medium`, or the path of an .onnx file."""

    summary = "Speak with Piper."
    extra = "piper"
    modules = ("piper", "huggingface_hub")
    image = "worker-piper"
    requests = (250, 512)

    def create(self, stage: "Stage", context: "EngineContext") -> "Engine":
        from omnistage.engines.piper.engine import PiperEngine

        return PiperEngine(self)

    def preflight(
        self, stage: "Stage", pipeline: "OmniPipeline", surroundings: "Surroundings"
    ) -> Iterator[Fault]:
        from omnistage.engines.piper.preflight import faults

        return faults(self, stage, pipeline, surroundings)

    @property
    def graph_role(self) -> "Role":
        return "speech"

    @property
    def likely_capacity(self) -> int:
        return 4


SOURCE = PiperSource
