"""What a worker and a gateway are told of their pipeline, by the operator or by `omnistage up`.

Each holds only what its process needs. A worker does not know its place in the graph, since each offer
tells it, so an edit restarts no more than it must.

An image may be older than the operator that configures it, and refuses a field that it does not know. So a
field is written only where the user set it, or uses what needs it.
"""

from hashlib import sha256
from json import dumps
from typing import Any, Self

from pydantic import Field, ValidationError
from pydantic.alias_generators import to_camel

from omnistage.spec.base import Model
from omnistage.spec.descriptor import Parallelism
from omnistage.spec.exits import ImageTooOld
from omnistage.spec.fields.gateway import GatewaySettings
from omnistage.spec.graph import Graph, Node, helpers_of
from omnistage.spec.pipeline import OmniPipeline
from omnistage.spec.stage import ENGINES, Stage

GATEWAY_BUDGET_BYTES = 1 << 30
"""For all that a gateway holds of its requests."""
HTTP_PORT = 8000
"""The gateway's API, and a worker's probes."""
PUBLIC_PORT = 8880
"""The gateway's API and playground, without its metrics, its load and its control routes."""
TOKENIZER_PATHS = ("/tokenize", "/detokenize")
"""The API's only routes outside /v1/, as in vLLM."""
STREAM_PORT = 7000
STREAM_PORT_NAME = "streams"
GROUP_PORT = 7100
"""Where a replica's followers join their leader."""
GROUP_VARIABLE = "OMNISTAGE_GROUP"
LEADER_FILE_VARIABLE = "OMNISTAGE_LEADER_FILE"
NODE_RANK_VARIABLE = "OMNISTAGE_NODE_RANK"
SECRET_VARIABLE = "OMNISTAGE_STREAM_SECRET"
"""Holds what a pipeline's processes know each other by."""
_MALLOC = ("hugetlb=1", f"mmap_threshold={32 << 20}", f"trim_threshold={64 << 20}")
WORKER_ENVIRONMENT = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{setting}" for setting in _MALLOC)}
"""ZMQ allocates for each tensor, and mapping small fresh pages costs more than the transfer.

So malloc asks for huge pages, and starts with the thresholds that it would otherwise grow to at most.
"""
COMPILE_CACHE_VARIABLE = "OMNISTAGE_COMPILE_CACHE"
"""A folder that outlives the worker, for what its engine compiles."""
GRPC_PORT = 50051
GRPC_ADDRESS_VARIABLE = "OMNISTAGE_GRPC_ADDRESS"
CONTROL_TOKEN_VARIABLE = "OMNISTAGE_CONTROL_TOKEN"
API_KEYS_VARIABLE = "OMNISTAGE_API_KEYS_PATH"
DATA_VARIABLE = "OMNISTAGE_DATA_DIR"
"""The folder that gateways keep uploaded voices and videos in."""

_WORKER_FIELDS = {
    "name",
    "nodes",
    "calls",
    "params",
    "maxConcurrency",
    "stuckSeconds",
    "drainSeconds",
    *ENGINES,
}
_MEMBER_FIELDS = {"name", "inputs", "output", "params", "routing", *ENGINES}
_GATEWAY_FIELDS = {"drainSeconds", *map(to_camel, GatewaySettings.model_fields)}


def is_api(path: str) -> bool:
    return path.startswith("/v1/") or path in TOKENIZER_PATHS


class _Config(Model):
    pipeline: str
    encryption: bool = False

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            if unknown := [
                (".".join(map(str, each["loc"])), each["input"] if each["type"] == "literal_error" else None)
                for each in error.errors()
                if each["type"] in ("extra_forbidden", "literal_error")
            ]:
                raise ImageTooOld(unknown) from None
            raise

    def to_json(self) -> str:
        return dumps(self.manifest(), indent=1, sort_keys=True)

    @property
    def revision(self) -> str:
        return sha256(self.to_json().encode()).hexdigest()[:10]


class WorkerConfig(_Config):
    stage: Stage
    members: list[Stage] = Field(default_factory=list)
    """For a conductor: its model's stages."""
    queueing: GatewaySettings | None = None
    """For a conductor or a caller: how long, and how many, requests may wait for those stages."""
    callees: list[Node] = Field(default_factory=list)
    """The `inputs` of each are its helpers."""
    parallelism: dict[str, Parallelism] = Field(default_factory=dict)
    """For a stage of an omni model: of each of the model's stages, by its engine's name for it."""
    sleep_after_seconds: int | None = None
    """With `autoscaling.idleAction: sleep`."""

    @classmethod
    def of(cls, pipeline: OmniPipeline, stage: Stage) -> Self:
        fields = _shared(pipeline) | {"stage": _only(stage, _WORKER_FIELDS)}
        if stage.is_conductor:
            members = stage.source.members(pipeline.stages)
            fields["members"] = [_only(member, _MEMBER_FIELDS) for member in members]
        elif parallelism := stage.source.parallelism(pipeline.stages):
            fields["parallelism"] = parallelism
        if stage.calls:
            nodes = pipeline.graph.by_name
            helpers = {each.name: helpers_of(each, pipeline.stages) for each in pipeline.stages}
            fields["callees"] = [
                nodes[name].manifest()
                | {"inputs": [each.name for each in helpers[name]], "outputs": [], "calls": []}
                for name in nodes[stage.name].calls
            ]
        if stage.autoscaling and stage.autoscaling.sleeps and stage.source.can_sleep:
            fields["sleepAfterSeconds"] = stage.autoscaling.idle_seconds
        if stage.places_work:
            fields["queueing"] = {
                "queueTimeoutSeconds": pipeline.spec.gateway.queue_timeout_seconds,
                "maxQueuedRequests": pipeline.spec.gateway.max_queued_requests,
            }
        return cls.model_validate(fields)


class GatewayConfig(_Config, GatewaySettings):
    served_model_names: list[str]
    graph: Graph
    drain_seconds: int

    @classmethod
    def of(cls, pipeline: OmniPipeline) -> Self:
        fields = {
            "servedModelNames": pipeline.spec.served_model_names or [pipeline.name],
            "graph": pipeline.graph,
        }
        return cls.model_validate(_only(pipeline.gateway, _GATEWAY_FIELDS) | _shared(pipeline) | fields)


def _shared(pipeline: OmniPipeline) -> dict[str, Any]:
    return {"pipeline": pipeline.name} | ({"encryption": True} if pipeline.spec.encryption else {})


def _only(part: Model, fields: set[str]) -> dict[str, Any]:
    return {key: value for key, value in part.manifest().items() if key in fields}
