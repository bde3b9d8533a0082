"""Queue depth, from the `/load` pages of a pipeline's pods. No I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import BaseModel, Field, ValidationError

from omnistage.spec.base import GATEWAY
from omnistage.spec.configs import HTTP_PORT
from omnistage_operator.client.kinds import Object
from omnistage_operator.observed import has_ended, is_leaving, is_ready, stages_run_by


class Source(NamedTuple):
    """A process that has a `/load` page."""

    stage: str
    pod: str
    host: str
    port: int
    is_leaving: bool = False


class _Queue(BaseModel):
    waiting: float = Field(ge=0, allow_inf_nan=False)
    demand: int = Field(ge=0)
    needed: int = 0
    served: int | None = None


class _Page(BaseModel):
    """A worker computes, a gateway has queues, and a conductor or a caller does both."""

    state: str = ""
    computing: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    capacity: int = Field(default=0, ge=0)
    stages: dict[str, _Queue] | None = None
    public_port: int | None = Field(default=None, alias="publicPort")


@dataclass
class Load:
    """Of one stage, over all pods. For the gateway, the depth is its live requests."""

    depth: float = 0
    demand: int = 0
    """Live requests that will need the stage."""
    needed: dict[str, int] = field(default_factory=dict)
    """For each gateway, the requests that ever have."""
    served: dict[str, int] = field(default_factory=dict)
    """Likewise those that have got past its queue. An older image does not say."""
    computing: float = 0
    capacity: int = 0
    ready: int = 0
    sleeping: int = 0
    public: int = 0
    """Of the ready gateways, those that have the public port."""
    unknown: str = ""
    """Why `depth` is not to be trusted. A partial sum would scale a busy stage down."""


def sources_in(pods: Iterable[Object]) -> list[Source]:
    """Ready pods, and gateways that drain: requests still wait in those."""
    sources = []
    for pod in pods:
        address, stages = pod.get("status", {}).get("podIP"), stages_run_by(pod)
        counts = stages == [GATEWAY] if is_leaving(pod) else is_ready(pod)
        if address and counts and not has_ended(pod):
            for place, stage in enumerate(stages):
                sources.append(
                    Source(stage, pod["metadata"]["name"], address, HTTP_PORT + place, is_leaving(pod))
                )
    return sources


def add_up(
    stages: Iterable[str], conducted: Mapping[str, list[str]], pages: Mapping[Source, bytes | str]
) -> dict[str, Load]:
    """A page that could not be had is the reason why not. `conducted`: who else queues for a stage."""
    loads = {stage: Load() for stage in stages}
    if not any(source.stage == GATEWAY for source in pages):
        for load in loads.values():
            load.unknown = "no gateway is ready"
    for source, content in pages.items():
        page = _read(source, content)
        if isinstance(page, str):
            for stage, load in loads.items():
                if not source.is_leaving and source.stage in (GATEWAY, stage, *conducted.get(stage, ())):
                    load.unknown = f"pod {source.pod} does not report its load ({page})"
            continue
        queues = page.stages or {}
        for stage in queues.keys() & loads.keys():
            loads[stage].depth += queues[stage].waiting
            loads[stage].demand += queues[stage].demand
            loads[stage].needed[source.pod] = queues[stage].needed
            if (served := queues[stage].served) is not None:
                loads[stage].served[source.pod] = served
        if own := loads.get(source.stage):
            busiest = max((queue.demand for queue in queues.values()), default=0)
            own.depth += busiest if page.computing is None else page.computing
            own.computing += page.computing or 0
            own.capacity = max(own.capacity, page.capacity)
            own.ready += not source.is_leaving
            own.public += bool(page.public_port) and not source.is_leaving
            own.sleeping += page.state == "sleeping"
    return loads


def _read(source: Source, content: bytes | str) -> _Page | str:
    if isinstance(content, str):
        return content
    try:
        page = _Page.model_validate_json(content)
    except ValidationError:
        return "its answer is not understood"
    is_whole = (page.stages if source.stage == GATEWAY else page.computing) is not None
    return page if is_whole else "its answer is not understood"
