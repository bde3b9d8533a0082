"""One response: a request to the stages, from `response.created` to `response.done`."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from omnistage.chunks import Audio, Text, ToolCall
from omnistage.gateway.conversation import Conversation
from omnistage.gateway.openai.fields import voice_name
from omnistage.gateway.openai.voices import Voices
from omnistage.gateway.pipeline import Pipeline, PipelineRequest, new_id
from omnistage.gateway.playground.waterfall import Waterfall
from omnistage.gateway.reading import values_of
from omnistage.gateway.realtime.audio.formats import Encoder
from omnistage.gateway.realtime.audio.heard import Listener
from omnistage.gateway.realtime.audio.hearing import Hearing
from omnistage.gateway.realtime.history import History, leave_out_older_half
from omnistage.gateway.realtime.items import Item, Message
from omnistage.gateway.realtime.outbox import ROOM_BYTES, Outbox, as_failure
from omnistage.gateway.realtime.output import Output
from omnistage.gateway.realtime.prompt import last_turn, messages_for, plain
from omnistage.gateway.realtime.settings import Settings
from omnistage.gateway.server.budget import Claim
from omnistage.gateway.server.errors import error_body
from omnistage.gateway.server.replies import usage_of
from omnistage.gateway.server.tasks import own_turn
from omnistage.routing.affinity import Affinity
from omnistage.routing.failure import Failure
from omnistage.routing.plan import Plan
from omnistage.routing.run import Run
from omnistage.spec.base import Output as OutputName
from omnistage.telemetry import tracing
from omnistage.transport.codec import mask_of, to_chunk
from omnistage.transport.messages import End

_DELTA_SECONDS = 0.5
"""A stage's chunk can be a long sentence, and many clients take no message over 1 MiB."""
_SAID = ("text", "audio")
_TOO_LONG = ("context_length_exceeded", "too_many_media")


@dataclass(kw_only=True)
class Wish:
    """What a response is to be made from."""

    settings: Settings
    voices: Voices
    items: list[Item]
    history: History | None
    """Where its output goes. None: out of band."""
    metadata: dict[str, Any] | None
    pace: float
    waterfall: Waterfall | None
    hearing: Hearing
    affinity: Affinity
    size: int
    """What it keeps: the event that asked for it, and its items even if they are deleted meanwhile."""


class Response:
    """Its stages may start at once, but nothing of it is read or told before `confirm`."""

    def __init__(self, pipeline: Pipeline, outbox: Outbox, wish: Wish, on_done: Callable[["Response"], None]):
        self.wish = wish
        self.listener = Listener(wish.pace) if wish.settings.speaks else None
        self.status = "in_progress"
        self._request_id = new_id()
        self.id = f"resp_{self._request_id}"
        self._pipeline, self._outbox, self._on_done = pipeline, outbox, on_done
        self._run: Run | None = None
        self._data: list[Any] = []
        self._confirmed = asyncio.Event()
        self._task: asyncio.Task[None] | None = asyncio.create_task(self._respond())

    def confirm(self) -> None:
        self._output = Output(self.id, self._outbox, self.wish.history, self.listener)
        self._outbox.send("response.created", response=self._shown())
        self._confirmed.set()

    def discard(self) -> None:
        task, self._task = self._task, None  # once cancelled it holds its frames, and they the prompt
        if task:
            task.cancel()
        if self._run:
            self._run.close()

    def cancel(self, reason: str) -> None:
        self.discard()
        self._finish("cancelled", End(), reason=reason)

    async def _respond(self) -> None:
        try:
            with tracing.span("realtime response", self._request_id, {}):
                end = await self._answer()
        except Exception as error:
            await self._confirmed.wait()
            failure = as_failure(error, self._request_id)
            self._outbox.send_error(failure)
            self._finish("failed", End(), error=error_body(failure)["error"])
            return
        if self.listener:
            self.listener.complete(self._output.text)
        if end.reason in ("length", "content_filter"):
            self._finish("incomplete", end, reason=end.reason.replace("length", "max_output_tokens"))
        else:
            self._finish("completed", end)

    async def _answer(self) -> End:
        wish, id_ = self.wish, self._request_id
        parts = {part for item in wish.items if isinstance(item, Message) for part in item.parts}
        earlier = parts.difference(last_turn(wish.items)) if wish.hearing.is_needed_later else set()
        awaited = (
            parts if wish.hearing.replaces_audio else earlier
        )  # else the stages take the last turn's audio
        if pending := [part.transcribing for part in awaited if part.transcribing]:
            await asyncio.wait(pending)
        if pending := [part.following for part in earlier if part.following]:
            await asyncio.wait(pending)
        while True:
            try:
                with Claim(self._pipeline.router) as claim:
                    return await self._ask_stages(id_, claim)
            except Failure as failure:
                await self._confirmed.wait()
                too_long = failure.code in _TOO_LONG and not self._output.items
                if not (
                    too_long and wish.settings.truncation != "disabled" and leave_out_older_half(wish.items)
                ):
                    raise
                id_ = new_id()
            await own_turn()

    async def _ask_stages(self, id_: str, claim: Claim) -> End:
        settings = self.wish.settings
        messages = await messages_for(self.wish.items, settings.instructions, claim)
        if claim.size > 1 << 20:
            await own_turn()
        conversation = Conversation(messages, self._pipeline.taps, claim)
        plan = plan_for(self._pipeline, settings, mask_of(conversation.kinds))
        chat = settings.as_chat()
        voice = await self.wish.voices.settings_for(chat.voice, claim)
        ask = PipelineRequest(
            id=id_,
            plan=plan,
            chunks=await conversation.chunks(),
            streamed=True,
            messages=lambda node: plain(conversation.for_stage(node)),
            settings=chat.settings(plan, voice),
            stage_params=settings.stage_params,
            metadata=self.wish.metadata or {},
            model=settings.model,
            affinity=self.wish.affinity,
            is_speculative=not self._confirmed.is_set(),
        )
        encoder = Encoder(settings.audio.output.format)
        async with self._pipeline.run(ask, claim) as reading:
            self._run = run = reading.run
            await self._confirmed.wait()
            run.confirm()
            while batches := await reading.read():
                data = [record for name, records in batches if name == "data" for record in records]
                claim.take_for_answer(sum(record.size for record in data))
                self._data += values_of(data)
                chunks = [to_chunk(r, name) for name, records in batches if name in _SAID for r in records]
                if text := "".join(chunk.text for chunk in chunks if isinstance(chunk, Text)):
                    self._output.write(text)
                for call in (chunk for chunk in chunks if isinstance(chunk, ToolCall)):
                    self._output.call(call)
                if sounds := [chunk for chunk in chunks if isinstance(chunk, Audio)]:
                    await self._speak(await encoder.add(sounds))
                await self._outbox.below(ROOM_BYTES)
        if self.listener:
            await self._speak(await encoder.finish())
        return run.answer.end

    async def _speak(self, data: bytes) -> None:
        rate = self.wish.settings.audio.output.format.bytes_a_second
        for start in range(0, len(data), size := int(rate * _DELTA_SECONDS)):
            piece = data[start : start + size]
            self._output.speak(piece, len(piece) / rate)
            await self._outbox.below(ROOM_BYTES)

    def _finish(self, status: str, end: End, **details: Any) -> None:
        self.status = status
        if self.listener and status in ("cancelled", "failed"):
            self.listener.interrupt(monotonic())
        self._output.close(whole=status == "completed")
        counts = usage_of(end)
        shown = self._shown() | {
            "status_details": {"type": status, **details} if details else None,
            "usage": {
                "input_tokens": counts["prompt_tokens"],
                "output_tokens": counts["completion_tokens"],
                "total_tokens": counts["total_tokens"],
                "input_token_details": counts["prompt_tokens_details"],
                "output_token_details": {"text_tokens": counts["completion_tokens"]},
            },
        }
        if self._data:
            shown["data"] = self._data
        if waterfall := self.wish.waterfall:
            if self._run:
                waterfall.add(self._run)
            shown["timings"] = waterfall.report()
        self._outbox.send("response.done", response=shown)
        self._on_done(self)

    def _shown(self) -> dict[str, Any]:
        settings, history = self.wish.settings, self.wish.history
        output = settings.audio.output
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": self.status,
            "status_details": None,
            "conversation_id": history.id if history else None,
            "output": [item.shown() for item in self._output.items],
            "output_modalities": settings.output_modalities,
            "max_output_tokens": settings.max_output_tokens,
            "audio": {"output": {"format": output.format, "voice": voice_name(output.voice)}},
            "metadata": self.wish.metadata,
            "usage": None,
        }


def plan_for(pipeline: Pipeline, settings: Settings, kinds: int) -> Plan:
    """Speech comes with its text, where the pipeline has any."""
    outputs: tuple[OutputName, ...] = ("text",)
    if settings.speaks:
        outputs = ("text", "audio") if "text" in pipeline.graph.outputs else ("audio",)
    return pipeline.plan_chat(kinds, (*outputs, "data"))
