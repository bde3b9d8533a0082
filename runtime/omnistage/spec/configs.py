"""What a worker and a gateway are told of their pipeline, by the operator or by `omnistage up`.

Each holds only what its process needs. A worker does not know its place in the graph, since each offer
tells it, so an edit restarts no more than it must.
"""

from hashlib import sha256
from json import dumps
from typing import Any, Self

from pydantic import ConfigDict

from omnistage.spec.base import Model
from omnistage.spec.graph import Graph, build_graph
from omnistage.spec.pipeline import OmniPipeline
from omnistage.spec.stage import ENGINES, Stage

HTTP_PORT = 8000
"""The gateway's API, and a worker's probes."""
STREAM_PORT = 7000
STREAM_PORT_NAME = "streams"
SECRET_VARIABLE = "OMNISTAGE_STREAM_SECRET"
"""Holds what a pipeline's processes know each other by."""
PULSE_PORT = 7001
"""Heartbeats, which have a thread and so a socket of their own."""

_WORKER_FIELDS = {"name", "params", "maxConcurrency", "stuckSeconds", "drainSeconds", *ENGINES}


class _Config(Model):
    # An image may hold an older worker than the operator that configures it.
    model_config = ConfigDict(extra="ignore")

    pipeline: str

    def to_json(self) -> str:
        return dumps(self.manifest(), indent=1, sort_keys=True)

    @property
    def revision(self) -> str:
        return sha256(self.to_json().encode()).hexdigest()[:10]


class WorkerConfig(_Config):
    stage: Stage

    @classmethod
    def of(cls, pipeline: OmniPipeline, stage: Stage) -> Self:
        fields = {key: value for key, value in stage.manifest().items() if key in _WORKER_FIELDS}
        return cls.model_validate({"pipeline": pipeline.name, "stage": fields})


class GatewayConfig(_Config):
    served_model_names: list[str]
    graph: Graph
    queue_timeout_seconds: float
    request_timeout_seconds: float
    drain_seconds: int

    @classmethod
    def of(cls, pipeline: OmniPipeline) -> Self:
        gateway = pipeline.spec.gateway
        fields: dict[str, Any] = {
            "pipeline": pipeline.name,
            "servedModelNames": pipeline.spec.served_model_names or [pipeline.name],
            "graph": build_graph(pipeline),
            "queueTimeoutSeconds": gateway.queue_timeout_seconds,
            "requestTimeoutSeconds": gateway.request_timeout_seconds,
            "drainSeconds": gateway.drain_seconds,
        }
        return cls.model_validate(fields)
