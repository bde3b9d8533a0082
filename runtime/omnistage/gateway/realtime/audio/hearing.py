"""Hears each spoken turn: for its transcript, and for the turns after it."""

import asyncio
from collections.abc import Callable
from functools import partial

from omnistage.chunks import Chunk, Text
from omnistage.gateway.pipeline import Pipeline, PipelineRequest, new_id
from omnistage.gateway.playground.waterfall import Waterfall
from omnistage.gateway.realtime.audio.turn import Turn
from omnistage.gateway.realtime.items import Message, Part, grown
from omnistage.gateway.realtime.outbox import Outbox, as_failure
from omnistage.gateway.realtime.settings import Settings
from omnistage.gateway.server.budget import Claim
from omnistage.gateway.spoken_turns import Yielded, messages_around, read_taps
from omnistage.placement_protocol import LIVE_INPUT
from omnistage.routing.affinity import Affinity
from omnistage.routing.failure import Failure
from omnistage.routing.plan import Plan
from omnistage.spec.base import REQUEST
from omnistage.telemetry import tracing
from omnistage.transport.codec import AUDIO, TEXT

_AT_ONCE = 2
_ANSWERS = ("text", "audio")


class Hearing:
    def __init__(
        self, pipeline: Pipeline, outbox: Outbox, affinity: Affinity, on_heard: Callable[[Message], None]
    ) -> None:
        graph, planner = pipeline.graph, pipeline.taps
        self.pending: set[asyncio.Task[None]] = set()
        self._route = planner.route
        answering = graph.upstream(node.name for output, node in graph.outputs.items() if output in _ANSWERS)
        self._taps = planner.of_all(answering)
        self._needs_recording = bool(self._taps.pop(REQUEST, 0))
        if planner.transcriber:
            self._taps.setdefault(planner.transcriber, TEXT)
        self._typist = next((stage for stage in self._taps if _is_cascade(pipeline, stage)), None)
        first = [stage for stage in (self._typist, planner.transcriber) if stage]
        on_the_way = {node.name for node in graph.upstream(first)}
        self._later = {stage: self._taps.pop(stage) for stage in self._taps.keys() - on_the_way}
        """Only later turns need these, so no answer and no transcript waits for them."""
        self._following: set[asyncio.Task[None]] = set()
        self.replaces_audio = self._typist is not None
        """The stages that answer would get only one stage's text anyway, so nothing is heard twice."""
        self.is_needed_later = self.replaces_audio or any(
            planner.of(node) for node in answering if not planner.takes_recording(node)
        )
        """Some stage cannot take the recording in place of what is heard."""
        self._pipeline, self._outbox, self._on_heard = pipeline, outbox, on_heard
        self._affinity = affinity
        self._slots, self._later_slots = asyncio.Semaphore(_AT_ONCE), asyncio.Semaphore(_AT_ONCE)

    def start(self, item: Message, settings: Settings, waterfall: Waterfall, *, announce: bool) -> None:
        for place, part in enumerate(item.parts):
            if part.audio:
                turn = Turn(item, place, settings, waterfall, self._outbox if announce else None, "whole")
                self.begin(turn)
                self.commit(turn)

    def can_begin_early(self, settings: Settings) -> bool:
        return len(self._plans(settings)) <= 1

    def takes_live_input(self, settings: Settings) -> bool:
        pools, plans = self._pipeline.router.pools, self._plans(settings)
        first = [s for plan, _ in plans for s in plan if any(edge.origin == REQUEST for edge in s.edges)]
        return len(plans) == 1 and all(pools[step.node.name].declares(LIVE_INPUT) for step in first)

    def begin(self, turn: Turn) -> None:
        if self._route or self._taps or self._later:
            turn.part.transcribing = task = asyncio.create_task(self._hear(turn))
            task.add_done_callback(partial(self._on_done, turn))

    def commit(self, turn: Turn) -> None:
        """Only now does the client, or a stage that cannot take things back, learn of it."""
        turn.commit()
        if (task := turn.part.transcribing) and turn.is_heard:
            self._conclude(turn)
        elif task:
            self.pending.add(task)

    def close(self) -> None:
        for task in self.pending | self._following:
            task.cancel()

    def _plans(self, settings: Settings) -> list[tuple[Plan, str | None]]:
        """Each with the stage whose text is the transcript."""
        planner = self._pipeline.taps
        last = self._route[-1].node.name if self._route else None
        if settings.type == "transcription":
            return [(self._pipeline.plan_route("transcription", AUDIO), last)]
        plans = [(self._route, last)] if self._route and not planner.transcriber else []
        return [*plans, (planner.plan(self._taps), planner.transcriber)] if self._taps else [*plans]

    def _on_done(self, turn: Turn, task: asyncio.Task[None]) -> None:
        self.pending.discard(task)
        turn.is_heard = not task.cancelled()
        if turn.is_heard and turn.is_committed:
            self._conclude(turn)
        self._on_heard(turn.item)

    async def _hear(self, turn: Turn) -> None:
        part, id_ = turn.part, ""
        try:
            async with self._slots:
                for plan, told in self._plans(turn.settings):
                    ask = self._ask(id_ := new_id(), plan, turn.first_chunks(), turn.settings)
                    yielded = await self._run(ask, turn, told)
                    if told in (None, self._pipeline.taps.transcriber):  # else it took a way of its own
                        part.yielded = yielded
                    if told:
                        part.text = yielded[told].text
            if self._typist in part.yielded:
                part.as_typed = part.yielded[self._typist].text
        except Exception as error:
            part.failure = as_failure(error, id_).with_traceback(None)
        if self.replaces_audio or turn.settings.type == "transcription":
            part.audio = None

    def _conclude(self, turn: Turn) -> None:
        part, settings = turn.part, turn.settings
        turn.finish()
        if part.failure:
            if self.is_needed_later and settings.audio.input.transcription is None:
                self._outbox.send_error(part.failure)  # the turn is lost, and nothing else says why
        elif self._later and settings.type != "transcription":
            self._follow(part, settings)
        elif part.yielded:
            part.needs_recording = self._needs_recording

    def _follow(self, part: Part, settings: Settings) -> None:
        plan = self._pipeline.taps.plan(self._later, AUDIO if part.audio else TEXT)
        ask = self._ask(new_id(), plan, [part.audio or Text(part.as_typed)], settings)

        async def follow() -> None:
            try:
                async with self._later_slots:
                    part.yielded = part.yielded | await self._run(ask, None, None)
                part.needs_recording = self._needs_recording
            except Exception as error:
                if (failure := as_failure(error, ask.id)).status >= 500:  # a refusal meets the answer too
                    self._outbox.send_error(failure)

        if part.audio or part.as_typed.strip():
            part.following = asyncio.create_task(follow())
            part.following.add_done_callback(self._following.discard)
            self._following.add(part.following)

    async def _run(self, ask: PipelineRequest, turn: Turn | None, told: str | None) -> dict[str, Yielded]:
        """The client is told of the text of the stage `told`, and of no other."""
        everything = ""

        def on_text(stage: str, delta: str) -> None:
            nonlocal everything
            everything = grown(everything, delta)
            if turn and stage == told:
                turn.add_text(delta)

        if turn:
            ask.is_open, ask.is_speculative = turn.way == "live", turn.way == "speculative"
        with tracing.span("realtime transcription", ask.id, {}), Claim(self._pipeline.router) as claim:
            async with self._pipeline.run(ask) as reading:
                if turn:
                    turn.attach(reading.run)
                yielded = await read_taps(reading, claim, on_text, turn.data if turn else None)
                if turn:
                    turn.waterfall.add(reading.run)
        return yielded

    def _ask(self, id_: str, plan: Plan, chunks: list[Chunk], settings: Settings) -> PipelineRequest:
        hints = settings.audio.input.transcription
        given = {"language": hints.language, "prompt": hints.prompt} if hints else {}
        system = [{"role": "system", "content": settings.instructions}] if settings.instructions else []
        return PipelineRequest(
            id=id_,
            plan=plan,
            chunks=chunks,
            streamed=True,
            messages=messages_around(system),
            settings={"transcription": {name: value for name, value in given.items() if value}},
            stage_params=settings.stage_params,
            affinity=self._affinity,
        )


def _is_cascade(pipeline: Pipeline, stage: str) -> bool:
    """Whether a typed turn takes the way of a spoken one, less this stage and those before it."""
    outputs = tuple(output for output in pipeline.graph.outputs if output in _ANSWERS)
    try:
        spoken, typed = pipeline.plan_chat(AUDIO, outputs), pipeline.plan_chat(TEXT, outputs)
    except Failure:
        return False
    listeners = {step.node.name for step in pipeline.taps.plan({stage: TEXT})}
    last = pipeline.graph.by_name[stage]
    rest = [step for step in spoken if step.node.name not in listeners]
    writes_only = last.role == "transcription" or "transcript" in last.outputs
    edges = [edge for step in rest for edge in step.edges]
    return (
        [step.node.name for step in rest] == [step.node.name for step in typed]
        and all(edge.origin == last.name for edge in edges if edge.origin in {REQUEST, *listeners})
        and all(writes_only or edge.kinds == TEXT for edge in edges if edge.origin == last.name)
    )
