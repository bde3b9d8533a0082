"""The pipeline, as the API's routes use it."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, partial
from time import monotonic
from typing import Any

from aiohttp import web
from msgspec import json

from omnistage.chunks import Chunk, Text
from omnistage.gateway.media.decoding import size_of
from omnistage.gateway.reading import Reading
from omnistage.gateway.server.budget import Claim
from omnistage.gateway.server.errors import invalid, unsupported
from omnistage.gateway.server.tasks import own_turn
from omnistage.gateway.stage_context import MAX_CONTEXT_BYTES, MAX_PROMPT_CHARACTERS, too_long
from omnistage.routing.affinity import Affinity
from omnistage.routing.failure import Failure
from omnistage.routing.fair_queue import Client
from omnistage.routing.plan import Plan, plan_chat, plan_route
from omnistage.routing.router import Router
from omnistage.routing.run import Run
from omnistage.routing.run_spec import RunSpec, Tally
from omnistage.routing.taps import TapPlanner
from omnistage.spec.configs import GatewayConfig
from omnistage.spec.faults import suggest
from omnistage.spec.graph import Node, Role, speakers
from omnistage.telemetry import tracing
from omnistage.transport.codec import to_record

Settings = Mapping[Role, Mapping[str, Any]]

CLIENT = ContextVar("client", default=Client())  # noqa: B039 - it is frozen

_AT_ONCE_BYTES = 256 << 10
_CHOICES_AT_ONCE = 8

_TAKES: Mapping[Role, list[Role]] = {
    "prefill": ["chat"],
    "decode": ["chat"],
    "omni": ["chat", "speech", "omni"],
}
"""Whose settings a stage of each role gets, where that is not just its own role's."""


def new_id() -> str:
    return os.urandom(16).hex()


@dataclass(kw_only=True)
class PipelineRequest:
    """One request to the stages."""

    id: str
    plan: Plan
    chunks: list[Chunk]
    """The run takes them over, and leaves the list empty."""
    streamed: bool
    messages: Callable[[Node], Sequence[Mapping[str, Any]]] = lambda node: ()
    settings: Settings = field(default_factory=dict)
    """For the stages of each role. A stage of the user's own gets them all."""
    stage_params: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    sampling_params_list: Sequence[Mapping[str, Any]] = ()
    """For a vLLM-Omni model's stages in order, or without such a model for the pipeline's."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    seconds: float | None = None
    priority: int = 0
    model: str | None = None
    """As the client named it, which may be an adapter."""
    affinity: Affinity | None = None
    is_open: bool = False
    is_speculative: bool = False
    session_seconds: float | None = None
    """Makes it a session that may last so long: its input stays open, and nothing is kept to run it again."""


class Pipeline:
    def __init__(self, config: GatewayConfig, router: Router) -> None:
        self.config, self.graph, self.router = config, config.graph, router
        self.plan_chat = cache(partial(plan_chat, config.graph))
        self.plan_route = cache(partial(plan_route, config.graph))
        self.observers: list[Callable[[Run], None]] = []
        """Each is shown every run as it ends."""
        self.models = [*config.served_model_names, *config.graph.adapters]
        self.taps = TapPlanner(config.graph)
        self.like_vllm_omni = config.audio_chunks == "vllmOmni"
        nodes = self.graph.nodes
        members = [member for node in nodes for member in node.members]
        self._stages = {*self.graph.by_name, *members}
        self._speakers = {node.name for node in speakers(self.graph) if node.role == "custom"}
        self._in_order = members or [node.name for node in nodes]

    def model_named(self, name: str | None) -> str:
        served = self.models
        if name is not None and name not in served:
            message = f"the model {name!r:.100} does not exist; this gateway serves {', '.join(served)}"
            raise Failure(404, message, param="model", code="model_not_found")
        return name or served[0]

    @asynccontextmanager
    async def run(self, ask: PipelineRequest, claim: Claim | None = None) -> AsyncIterator[Reading]:
        async with self.runs([ask], claim) as (reading,):
            yield reading

    @asynccontextmanager
    async def runs(
        self, asks: Sequence[PipelineRequest], claim: Claim | None = None
    ) -> AsyncIterator[list[Reading]]:
        """Leaving the block, as a handler does when its client hangs up, cancels every stage.

        A `claim` has the media of the first ask, which the others share. They move to the runs.
        """
        self._check(asks)
        media = sum(map(size_of, asks[0].chunks)) if claim else 0
        with ExitStack() as stack:
            claim = claim or stack.enter_context(Claim(self.router))
            answers, tally = stack.enter_context(claim.part()), Tally()
            readings: list[Reading] = []
            for number, ask in enumerate(asks, 1):
                with claim.part() as unsent:
                    spec = await self._spec(ask, unsent)
                spec.tally, spec.count = tally, answers.take_for_answer
                if number == 1:
                    claim.hold(-media)
                # What a run holds, and a copy of its text on the way to a stage.
                size = sum(record.size + len(record.head) for record in spec.input)
                size += 2 * sum(map(len, spec.contexts.values()))
                claim.check(size * (len(asks) if number == 1 and ask.chunks is asks[-1].chunks else 1))
                stack.callback(_end, run := Run(self.router, spec, self._observe))
                readings.append(Reading(run, answers))
                if number < len(asks) and (size > _AT_ONCE_BYTES or number % _CHOICES_AT_ONCE == 0):
                    await own_turn()
            for ask in asks:
                ask.chunks.clear()
            yield readings

    def slots_for(self, plan: Plan) -> int:
        pools = [self.router.pools[step.node.name] for step in plan]
        return min(sum(replica.capacity for replica in pool.replicas.values()) for pool in pools)

    def _check(self, asks: Sequence[PipelineRequest]) -> None:
        ask = asks[0]
        for name in ask.stage_params.keys() - self._stages:
            raise invalid("stage_params", f"unknown stage {name!r:.70}; {suggest(name[:70], self._stages)}")
        if len(ask.sampling_params_list) > len(self._in_order):
            message = f"it has more entries than there are stages: {', '.join(self._in_order)}"
            raise invalid("sampling_params_list", message)
        # What an idle gateway would refuse too is not told to try again later.
        queued = self.router.bounds.queued_requests
        if len(asks) > 1 and len(asks) > (most := self.slots_for(ask.plan) + queued):
            raise invalid("n", f"the stages and their queues have room for {most} choices", "invalid_value")

    async def _spec(self, ask: PipelineRequest, claim: Claim) -> RunSpec:
        if sum([len(chunk.text) for chunk in ask.chunks if isinstance(chunk, Text)]) > MAX_PROMPT_CHARACTERS:
            message = f"the prompt is longer than {MAX_PROMPT_CHARACTERS:,} characters"
            raise invalid(None, message, "context_length_exceeded")
        affinity = ask.affinity
        if ask.model in self.graph.adapters:
            having = (node.name for node in self.graph.nodes if ask.model in node.adapters)
            chosen = {name: {"adapter": ask.model, **ask.stage_params.get(name, {})} for name in having}
            ask = replace(ask, stage_params={**ask.stage_params, **chosen})
            affinity = affinity and Affinity.of(affinity.key, ask.model, is_new=affinity.is_new)
        facts: dict[str, Any] = {"streamed": ask.streamed, "affinity": affinity, **tracing.carrier()}
        if ask.session_seconds:
            facts["session"] = True
        elif ask.streamed and any("audio" in step.outputs for step in ask.plan):
            facts["listener"] = True
        contexts = {}
        for node in (step.node for step in ask.plan):
            hints = facts | {"aloud": True} if node.name in self._speakers else facts
            if node.calls and ask.stage_params:
                called, given = self.graph.called_by([node.name]), ask.stage_params
                theirs = {name: given[name] for name in given if self.graph.node_of(name) in called}
                hints = hints | {"stage_params": theirs}
            context = json.encode((ask.messages(node), self._params(ask, node), ask.metadata, hints))
            if len(context) > MAX_CONTEXT_BYTES:
                raise too_long()
            contexts[node.name] = context
            claim.take(len(context))
            if len(context) > _AT_ONCE_BYTES:
                await own_turn()
        records = [to_record(chunk) for chunk in ask.chunks]
        if (copied := sum(len(record.head) for record in records)) > _AT_ONCE_BYTES:
            claim.take(copied)
            await own_turn()
        seconds = ask.seconds and min(ask.seconds, self.router.bounds.request_seconds)
        return RunSpec(
            ask.id,
            ask.plan,
            records,
            contexts,
            ask.streamed,
            ask.session_seconds or seconds,
            client=CLIENT.get(),
            priority=ask.priority,
            affinity=affinity,
            is_open=ask.is_open or bool(ask.session_seconds),
            is_speculative=ask.is_speculative,
        )

    def _observe(self, run: Run) -> None:
        for observer in self.observers:
            observer(run)

    def _params(self, ask: PipelineRequest, node: Node) -> dict[str, Any]:
        """The more exactly a setting names its stage, the more it weighs."""
        params: dict[str, Any] = {}
        for role, settings in ask.settings.items():
            if _takes(node, role):
                params |= settings
        if not (ask.sampling_params_list or ask.stage_params):
            return params
        listed = dict(zip(self._in_order, ask.sampling_params_list, strict=False))
        if entries := [listed[name] for name in node.members if name in listed]:
            params["sampling_params_list"] = entries
        if named := {name: ask.stage_params[name] for name in node.members if name in ask.stage_params}:
            params["stage_params"] = named
        return {**params, **listed.get(node.name, {}), **ask.stage_params.get(node.name, {})}


def _end(run: Run) -> None:
    run.close()
    run.answer.discard()
    for stage, placement in run.placements.items():
        if queued := placement.times.queued:
            tracing.past_span(f"wait for {stage}", queued, placement.times.accepted or monotonic())


def honoured(plan: Plan, settings: Settings) -> Settings:
    """Refuses a setting that no stage would get."""
    for role, given in settings.items():
        if given and not any(_takes(step.node, role) for step in plan):
            raise unsupported(next(iter(given)), "no stage that this request needs takes it")
    return settings


def _takes(node: Node, role: Role) -> bool:
    return node.role == "custom" or role in _TAKES.get(node.role, [node.role])


PIPELINE = web.AppKey("pipeline", Pipeline)
DRAINING = web.AppKey("draining", asyncio.Event)
BUSY: web.AppKey[Callable[[], AbstractContextManager[None]]] = web.AppKey("busy")
"""A drain waits for whatever is inside such a block."""
REQUEST_ID = web.RequestKey("id", str)
