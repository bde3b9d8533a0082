"""Transcribes each spoken turn as soon as it is committed."""

import asyncio
from collections.abc import Callable
from functools import partial

from omnistage import tracing
from omnistage.chunks import Audio, Text
from omnistage.gateway.errors import error_body
from omnistage.gateway.pipeline import Ask, Pipeline, new_id
from omnistage.gateway.playground.waterfall import Waterfall
from omnistage.gateway.realtime.items import Message, Part, grown
from omnistage.gateway.realtime.outbox import Outbox, as_failure
from omnistage.gateway.realtime.settings import Settings
from omnistage.routing.failure import Failure
from omnistage.routing.plan import Plan
from omnistage.spec.base import REQUEST
from omnistage.transport.codec import AUDIO, TEXT, to_chunk

_AT_ONCE = 2
_EVENT = "conversation.item.input_audio_transcription"


class Hearing:
    def __init__(self, pipeline: Pipeline, outbox: Outbox, on_heard: Callable[[], None]) -> None:
        self.pending: set[asyncio.Task[None]] = set()
        self.plan = (
            pipeline.plan_route("transcription", AUDIO) if pipeline.graph.routes.transcription else None
        )
        self.replaces_audio = bool(self.plan) and _is_cascade(pipeline, self.plan or [])
        """The stages that answer would get only the transcript anyway, so nothing is heard twice."""
        self._pipeline, self._outbox, self._on_heard = pipeline, outbox, on_heard
        self._slots = asyncio.Semaphore(_AT_ONCE)

    def start(self, item: Message, settings: Settings, waterfall: Waterfall, *, announce: bool) -> None:
        shown = announce and bool(settings.audio.input.transcription or settings.type == "transcription")
        for place, part in enumerate(item.parts):
            if part.audio and self.plan:
                tell = partial(self._tell, shown, item_id=item.id, content_index=place)
                part.transcribing = asyncio.create_task(
                    self._hear(part, part.audio, settings, waterfall, tell)
                )
                part.transcribing.add_done_callback(self._on_done)
                self.pending.add(part.transcribing)

    def close(self) -> None:
        for task in self.pending:
            task.cancel()

    def _tell(self, shown: bool, ending: str, **fields: object) -> None:
        if shown:
            self._outbox.send(f"{_EVENT}.{ending}", **fields)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self.pending.discard(task)
        self._on_heard()

    async def _hear(
        self, part: Part, audio: Audio, settings: Settings, waterfall: Waterfall, tell: Callable[..., None]
    ) -> None:
        hints = settings.audio.input.transcription
        given = {"language": hints.language, "prompt": hints.prompt} if hints else {}
        ask = Ask(
            id=new_id(),
            plan=self.plan or [],
            chunks=[audio],
            streamed=True,
            settings={"transcription": {name: value for name, value in given.items() if value}},
            stage_params=settings.stage_params,
        )
        try:
            async with self._slots:
                part.text = await self._transcribe(ask, waterfall, tell)
            tell("completed", transcript=part.text, usage={"type": "duration", "seconds": audio.seconds})
        except Exception as error:
            part.failure = as_failure(error, ask.id)
            tell("failed", error=error_body(part.failure)["error"])
            if self.replaces_audio and hints is None:  # no answer will come, and nothing else says why
                self._outbox.send_error(part.failure)
        if self.replaces_audio or settings.type == "transcription":
            part.audio = None

    async def _transcribe(self, ask: Ask, waterfall: Waterfall, tell: Callable[..., None]) -> str:
        text = ""
        with tracing.span("realtime transcription", ask.id, {}), self._pipeline.run(ask) as run:
            while batches := await run.answer.read():
                chunks = (to_chunk(record, output) for output, records in batches for record in records)
                if delta := "".join(chunk.text for chunk in chunks if isinstance(chunk, Text)):
                    text = grown(text, delta)
                    tell("delta", delta=delta)
            waterfall.add(run)
        return text


def _is_cascade(pipeline: Pipeline, route: Plan) -> bool:
    """Whether a typed turn takes the way of a spoken one, less the stages that turn speech into text."""
    outputs = [output for output in pipeline.graph.outputs if output in ("text", "audio")]
    try:
        spoken, typed = pipeline.plan_chat(AUDIO, tuple(outputs)), pipeline.plan_chat(TEXT, tuple(outputs))
    except Failure:
        return False
    listeners, last = {step.node.name for step in route}, route[-1].node
    rest = [step for step in spoken if step.node.name not in listeners]
    writes_only = last.role == "transcription" or "transcript" in last.outputs
    edges = [edge for step in rest for edge in step.edges]
    return (
        [step.node.name for step in rest] == [step.node.name for step in typed]
        and all(edge.origin == last.name for edge in edges if edge.origin in {REQUEST, *listeners})
        and all(writes_only or edge.kinds == TEXT for edge in edges if edge.origin == last.name)
    )
