"""The pipeline, as the API's routes use it."""

import asyncio
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from aiohttp import web
from msgspec import json

from omnistage.chunks import Chunk
from omnistage.gateway.errors import invalid
from omnistage.routing.failure import Failure
from omnistage.routing.order import Order
from omnistage.routing.plan import Plan, plan_chat, plan_route
from omnistage.routing.router import Router
from omnistage.routing.run import Run
from omnistage.spec.configs import GatewayConfig
from omnistage.spec.faults import suggest
from omnistage.spec.graph import Node, Role
from omnistage.transport.codec import to_record

_TAKES: Mapping[Role, list[Role]] = {
    "prefill": ["chat"],
    "decode": ["chat"],
    "omni": ["chat", "speech", "omni"],
}
"""Whose settings a stage of each role gets, where that is not just its own role's."""


def new_id() -> str:
    return os.urandom(16).hex()


@dataclass(kw_only=True)
class Ask:
    """One request to the stages."""

    id: str
    plan: Plan
    chunks: Sequence[Chunk]
    streamed: bool
    messages: Callable[[Node], Sequence[Mapping[str, Any]]] = lambda node: ()
    settings: Mapping[Role, Mapping[str, Any]] = field(default_factory=dict)
    """For the stages of each role. A stage of the user's own gets them all."""
    stage_params: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    seconds: float | None = None


class Pipeline:
    def __init__(self, config: GatewayConfig, router: Router) -> None:
        self.config, self.graph, self.router = config, config.graph, router
        self.plan_chat = cache(partial(plan_chat, config.graph))
        self.plan_route = cache(partial(plan_route, config.graph))

    def model_named(self, name: str | None) -> str:
        served = self.config.served_model_names
        if name is not None and name not in served:
            message = f"the model {name!r:.100} does not exist; this gateway serves {', '.join(served)}"
            raise Failure(404, message, param="model", code="model_not_found")
        return name or served[0]

    @contextmanager
    def run(self, ask: Ask) -> Iterator[Run]:
        """Leaving the block, as a handler does when its client hangs up, cancels every stage."""
        for name in ask.stage_params.keys() - self.graph.by_name.keys():
            raise invalid(
                "stage_params", f"unknown stage {name!r:.70}; {suggest(name[:70], self.graph.by_name)}"
            )
        contexts = {step.node.name: _context(ask, step.node) for step in ask.plan}
        records = [to_record(chunk) for chunk in ask.chunks]
        run = self.router.start(Order(ask.id, ask.plan, records, contexts, ask.streamed, ask.seconds))
        try:
            yield run
        finally:
            run.close()


def _context(ask: Ask, node: Node) -> bytes:
    params: dict[str, Any] = {}
    for role, settings in ask.settings.items():
        if node.role == "custom" or role in _TAKES.get(node.role, [node.role]):
            params |= settings
    return json.encode((ask.messages(node), params | dict(ask.stage_params.get(node.name, {})), ask.metadata))


PIPELINE = web.AppKey("pipeline", Pipeline)
DRAINING = web.AppKey("draining", asyncio.Event)
REQUEST_ID = web.RequestKey("id", str)
