"""The whole resource."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from omnistage.spec.base import MAX_STAGES, Model, StageName
from omnistage.spec.conductors import with_conductors
from omnistage.spec.gateway import GatewaySettings
from omnistage.spec.merge import merge
from omnistage.spec.pods import PodFields
from omnistage.spec.stage import Stage, StageDefaults


class Span(Model):
    """The stages that serve a route: these two and all between them."""

    from_: StageName = Field(alias="from")
    """The stage that gets the client's input."""
    to: StageName
    """The stage whose chunks are the answer."""


class Routes(Model):
    """Where requests other than chat enter and leave, if the stages' types do not already say it."""

    speech: Span | None = None
    """The stages that serve /v1/audio/speech."""
    transcription: Span | None = None
    """The stages that serve /v1/audio/transcriptions."""


class GatewayService(Model):
    """The Service in front of the gateway."""

    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """The Service's type."""
    port: int = Field(default=8000, ge=1, le=65_535)
    """The Service's port."""
    annotations: dict[str, str] = Field(default_factory=dict)
    """Annotations for the Service, such as a cloud load balancer's."""


class Gateway(PodFields, GatewaySettings):
    """The pods that serve OpenAI's API and route to the stages."""

    replicas: int = Field(default=1, ge=0, le=10_000)
    """How many pods run the gateway."""
    service: GatewayService = GatewayService()
    """The Service in front of the gateway."""


class PipelineSpec(Model):
    """A graph of stages behind one gateway."""

    stages: list[Stage] = Field(min_length=1, max_length=MAX_STAGES)
    """The stages, in any order. Their `inputs` must form no cycle."""
    served_model_names: list[Annotated[str, Field(min_length=1, max_length=256)]] | None = Field(
        default=None, min_length=1, max_length=64
    )
    """What clients put in `model`. Default: the pipeline's name."""
    routes: Routes = Routes()
    """Where speech and transcription requests enter and leave."""
    stage_defaults: StageDefaults = StageDefaults()
    """Settings for every stage. A stage's own win; maps and `env` are merged."""
    encryption: bool = False
    """Encrypt all traffic between pods with CURVE. Large tensors then move several times slower."""
    gateway: Gateway = Gateway()
    """The pods that serve OpenAI's API and route to the stages."""


class Metadata(Model):
    """The part of an object's metadata that we read. The rest is the API server's to judge."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)
    namespace: str | None = None
    uid: str | None = None
    generation: int | None = None


class OmniPipeline(Model):
    """An omni model, served as a graph of stages."""

    api_version: Literal["omnistage.io/v1alpha1"]
    kind: Literal["OmniPipeline"]
    metadata: Metadata
    spec: PipelineSpec
    status: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        return self.metadata.name

    @cached_property
    def stages(self) -> list[Stage]:
        """The stages with `stageDefaults` applied, and a conductor for each vLLM-Omni model."""
        defaults = self.spec.stage_defaults.manifest()
        return with_conductors(
            [Stage.model_validate(_with_defaults(defaults, stage.manifest())) for stage in self.spec.stages],
            defaults,
        )


def _with_defaults(defaults: dict[str, Any], stage: dict[str, Any]) -> dict[str, Any]:
    return stage | {
        key: merge(value, stage[key], key) if key in stage else value for key, value in defaults.items()
    }
