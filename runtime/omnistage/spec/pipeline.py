"""The whole resource."""

from functools import cached_property
from math import ceil
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from omnistage.spec.base import MAX_STAGES, Model
from omnistage.spec.fields.access import ModelCache, NetworkPolicy, SecretReference, Storage
from omnistage.spec.fields.gateway import GatewaySettings
from omnistage.spec.fields.pods import PodFields
from omnistage.spec.fields.scaling import Autoscaling
from omnistage.spec.graph import Graph, Routes, build_graph
from omnistage.spec.merge import merge
from omnistage.spec.placement import placed
from omnistage.spec.stage import ENGINES, Stage, StageDefaults

Hostname = Annotated[str, Field(pattern=r"^(\*\.)?[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)]


class GatewayService(Model):
    """The Service in front of the gateway."""

    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """The Service's type. Any but ClusterIP publishes only the API and the playground."""
    port: int = Field(default=8000, ge=1, le=65_535)
    """The Service's port."""
    annotations: dict[str, str] = Field(default_factory=dict)
    """Annotations for the Service, such as a cloud load balancer's."""


class ParentReference(Model):
    """A Gateway of the Gateway API."""

    name: str = Field(min_length=1, max_length=253)
    """Its name."""
    namespace: str | None = Field(default=None, min_length=1, max_length=63)
    """Default: the pipeline's."""
    section_name: str | None = Field(default=None, min_length=1, max_length=253)
    """One of its listeners."""
    port: int | None = Field(default=None, ge=1, le=65_535)
    """Its listeners on this port."""
    group: str | None = Field(default=None, max_length=253)
    """For a parent of another kind."""
    kind: str | None = Field(default=None, min_length=1, max_length=63)
    """For a parent of another kind."""


class GatewayRoute(Model):
    """An HTTPRoute to the API and the playground, and to nothing else."""

    parent_refs: list[ParentReference] = Field(min_length=1, max_length=32)
    """The Gateways that publish it."""
    hostnames: list[Hostname] = Field(default_factory=list, max_length=16)
    """Default: those of the Gateways' listeners."""


class Gateway(PodFields, GatewaySettings):
    """The pods that serve OpenAI's API and route to the stages."""

    replicas: int = Field(default=1, ge=0, le=10_000)
    """How many pods run the gateway. Unset on a cluster: 2 if any stage can have several."""
    autoscaling: Autoscaling | None = None
    """Follow the number of live requests, in place of `replicas`."""
    service: GatewayService = GatewayService()
    """The Service in front of the gateway."""
    route: GatewayRoute | None = None
    """Publish the gateway through the Gateway API."""
    api_keys_secret_ref: SecretReference | None = None
    """Require an API key: any line of any of the Secret's values, or of `key`. Edits need no restart."""
    storage: Storage | None = None
    """Where uploaded voices and videos are kept. Locally: `omnistage up --data-dir`."""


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
    gpu_budget: int | None = Field(default=None, ge=1, le=10_000)
    """The most GPUs that all stages may hold together. Autoscaled ones share them by the work they have."""
    model_cache: ModelCache | None = None
    """Where stages keep what they download, and find models that you put there."""
    hub_token_secret_ref: SecretReference | None = None
    """A Hugging Face token for gated and private models. The default `key` is `token`."""
    network_policy: NetworkPolicy = NetworkPolicy()
    """NetworkPolicies that follow the graph."""
    runtime_version: str | None = Field(default=None, pattern=r"^\w[\w.-]*$", max_length=128)
    """Our images' tag. Unset, a pipeline keeps the version that it has until its spec next changes."""
    encryption: bool = False
    """Encrypt all traffic between pods with CURVE. Large tensors then move several times slower."""
    gateway: Gateway = Gateway()
    """The pods that serve OpenAI's API and route to the stages."""


class Metadata(Model):
    """The part of an object's metadata that we read. The rest is the API server's to judge."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)
    namespace: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)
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
        """With `stageDefaults` and placement applied, and the stages that engines add."""
        defaults = self._drain | self.spec.stage_defaults.manifest()
        stages = [Stage.model_validate(_with_defaults(defaults, s.manifest())) for s in self.spec.stages]
        stages = placed(stages)
        for source in ENGINES.values():
            stages = [*stages, *map(Stage.model_validate, source.added_stages(stages, defaults))]
        return stages

    @cached_property
    def graph(self) -> Graph:
        """Plans, NetworkPolicies and layouts all read this one."""
        return build_graph(self.stages, self.spec.routes)

    @cached_property
    def gateway(self) -> Gateway:
        """With its default drain and count."""
        most = max(
            each.autoscaling.max_replicas if each.autoscaling else each.replicas for each in self.stages
        )
        count = {"replicas": 2} if most > 1 and not self.spec.gateway.autoscaling else {}
        return Gateway.model_validate(self._drain | count | self.spec.gateway.manifest())

    @property
    def _drain(self) -> dict[str, Any]:
        """So that no rollout cuts a request that is within its time."""
        return {"drainSeconds": ceil(self.spec.gateway.request_timeout_seconds)}


def _with_defaults(defaults: dict[str, Any], stage: dict[str, Any]) -> dict[str, Any]:
    if "replicas" in stage:
        defaults = {key: value for key, value in defaults.items() if key != "autoscaling"}
    return stage | {
        key: merge(value, stage[key], key) if key in stage else value for key, value in defaults.items()
    }
