"""A run's chunks as one choice of a chat completion, whole or in events."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from itertools import count
from typing import Any, cast

from msgspec import json

from omnistage.chunks import Audio, Data, Image, Reasoning, Text, ToolCall
from omnistage.gateway.audio_ids import NEVER_EXPIRES, audio_id
from omnistage.gateway.media.audio_out import AudioEncoder, AudioFormat, in_base64
from omnistage.gateway.media.image_out import as_data_url
from omnistage.gateway.openai.chat_body import ChatBody
from omnistage.gateway.openai.choices import Choice, Head
from omnistage.gateway.openai.prompt_details import PromptDetails
from omnistage.gateway.reading import Reading, values_of
from omnistage.gateway.server.errors import invalid
from omnistage.gateway.server.replies import JsonList, JsonText, Piece, event_pieces
from omnistage.gateway.server.tasks import in_thread
from omnistage.transport.codec import TEXT, to_chunk
from omnistage.transport.messages import Record

_encode = json.Encoder().encode
_AFTER = b',"logprobs":null,"finish_reason":null}]}\n\n'


class ChatChoice(Choice):
    """In OpenAI's shape."""

    def __init__(self, body: ChatBody, head: Head, index: int, reading: Reading) -> None:
        super().__init__(body, head, index, reading)
        self.speaks = "audio" in reading.answer.outputs
        self.writes = "text" in (body.modalities or ["text"])
        self.format: AudioFormat = (body.audio and body.audio.format) or "wav"
        self.encoder = AudioEncoder("pcm16" if body.stream else self.format, body.stream)
        self._body = body
        self._image_indexes = count()
        self._text: list[str] = []
        self._calls: dict[int, dict[str, Any]] = {}
        self._arguments: defaultdict[int, JsonText] = defaultdict(JsonText)

    async def whole(self) -> list[dict[str, Any]]:
        text, reasoning = JsonText(), JsonText()
        logprobs, ids, data = JsonList(), JsonList(), JsonList()
        text.add(self._body.echoed)
        images: list[dict[str, Any]] = []
        choice: dict[str, Any] = {"index": self.index}
        while batches := await self.reading.read():
            for output, records in batches:
                if output == "transcript":
                    self.beside["input_transcript"] = _heard(records)
                elif output == "audio":
                    await self.encoder.add(_sounds(records))
                elif output == "image":
                    images += [await _image_part(record) for record in records]
                elif output == "data":
                    data.extend(values_of(records))
                else:
                    for chunk in (to_chunk(record, output) for record in records):
                        if self.shows_ids and isinstance(chunk, Text | Reasoning):
                            ids.extend(chunk.token_ids)
                        if isinstance(chunk, Text):
                            text.add(chunk.text)
                            logprobs.extend(chunk.logprobs)
                            if self.speaks:
                                self._text.append(chunk.text)
                        elif isinstance(chunk, ToolCall):
                            self._add_call(chunk)
                        elif isinstance(chunk, Data):
                            if experts := (details := PromptDetails.of(chunk)).routed_experts:
                                choice["routed_experts"] = experts
                            else:
                                self.beside |= self._about_prompt(details)
                        elif self._body.include_reasoning:
                            reasoning.add(cast(Reasoning, chunk).text)
        self._check_answered()
        shown = self.writes and (text or not self._calls)
        message: dict[str, Any] = {"role": "assistant", "content": text if shown else None}
        if reasoning:
            message["reasoning"] = reasoning
        if self._calls:
            for index, call in self._calls.items():
                call["function"]["arguments"] = self._arguments[index]
            calls = (self._calls[index] for index in sorted(self._calls))
            message["tool_calls"] = [{key: call[key] for key in ("id", "type", "function")} for call in calls]
        if self.speaks:
            sound = await in_base64(await self.encoder.finish())
            message["audio"] = await _audio_head(self._text) | {"data": sound, "transcript": text}
        if images:
            message["images"] = images
        if self.run.answer.has_data:
            message["data"] = data
        choice |= {"message": message, "finish_reason": self.reason()}
        if self.shows_ids:
            choice["token_ids"] = ids
        return [choice | {"logprobs": {"content": logprobs} if self._body.logprobs else None}]

    def greeting(self) -> list[Piece]:
        return self.event(
            "text",
            {"delta": {"role": "assistant", **({"content": self._body.echoed} if self.writes else {})}},
        )

    async def events(self, lead: list[Piece], tail: Callable[[], bytes]) -> AsyncGenerator[list[Piece], None]:
        reading, before = self.reading, self.opening(self.head_for("text")) + b'"delta":'
        plain = self.writes and not (self.speaks or self.counts or self.shows_ids or self._body.logprobs)
        before_text, after_text = before + b'{"content":', b"}" + _AFTER
        parts = lead
        while batches := await reading.read():
            for output, records in batches:
                if output == "text":
                    for record in records:
                        chunk: Any = to_chunk(record, output)
                        if plain and record.kind == TEXT:  # this runs for every token
                            if chunk.text:
                                parts += (before_text, _encode(chunk.text), after_text)
                        elif isinstance(chunk, Data):
                            about = self._about_prompt(PromptDetails.of(chunk))
                            parts += self.event("text", self.no_delta(), **about)
                        elif rest := self._delta(chunk):
                            parts += (before, rest)
                elif output == "audio":
                    parts += await self.audio_events(_sounds(records))
                elif output == "image":
                    for record in records:
                        parts += self.image_event(await _image_part(record))
                elif output == "data":
                    delta = self.no_delta()["delta"] | {"data": values_of(records)}
                    parts += self.event("text", {"delta": delta})
                else:
                    parts += self.event("text", self.no_delta(), input_transcript=_heard(records))
            if parts and not reading.is_over:
                yield parts
                parts = []
        self._check_answered()
        if self.speaks:
            parts += await self.last_audio_event()
        parts += self.event("text", self.no_delta() | {"finish_reason": self.reason()})
        yield [*parts, tail()]

    def event(self, modality: str, choice: dict[str, Any], **beside: Any) -> list[Piece]:
        choices = [{"index": self.index, "logprobs": None, "finish_reason": None} | choice]
        return event_pieces(self.head_for(modality) | {"choices": choices} | beside)

    def reason(self) -> str:
        return self.run.answer.end.reason or ("tool_calls" if self._calls else "stop")

    def head_for(self, modality: str) -> Head:
        return self.head

    def no_delta(self) -> dict[str, Any]:
        return {"delta": {}}

    def text_delta(self, text: str) -> dict[str, Any]:
        delta: dict[str, Any] = {"content": text} if self.writes else {}
        if self.speaks:
            self._text.append(text)
            delta["audio"] = {"transcript": text}
        return delta

    async def audio_events(self, chunks: list[Audio]) -> list[Piece]:
        if not (pcm := await self.encoder.add(chunks)):
            return []
        return [
            self.opening(self.head),
            b'"delta":{"audio":{"data":',
            *(await in_base64(pcm)).pieces,
            b"}}",
            _AFTER,
        ]

    async def last_audio_event(self) -> list[Piece]:
        audio = await _audio_head(self._text)
        if pcm := await self.encoder.finish():
            audio["data"] = await in_base64(pcm)
        return self.event("audio", {"delta": {"audio": audio}})

    def image_event(self, part: dict[str, Any]) -> list[Piece]:
        # OpenAI's clients join the lists in deltas by their items' `index`.
        return self.event("image", {"delta": {"images": [part | {"index": next(self._image_indexes)}]}})

    def _check_answered(self) -> None:
        if self.run.answer.heard_no_speech:
            raise invalid(
                "messages", "the recording holds no speech, so there is nothing to answer", "no_speech"
            )

    def _delta(self, chunk: Text | Reasoning | ToolCall) -> bytes | None:
        """An event from its delta on."""
        if isinstance(chunk, ToolCall):
            return _encode({"tool_calls": [self._add_call(chunk)]}) + _AFTER
        logprobs = None
        if isinstance(chunk, Reasoning):
            delta = {"reasoning": chunk.text} if chunk.text and self._body.include_reasoning else {}
        else:
            logprobs = {"content": chunk.logprobs} if chunk.logprobs and self._body.logprobs else None
            delta = self.text_delta(chunk.text) if chunk.text or logprobs else {}
        closing = self.closing(logprobs, chunk.token_ids)
        return _encode(delta) + closing if delta or (self.shows_ids and chunk.token_ids) else None

    def _about_prompt(self, details: PromptDetails) -> dict[str, Any]:
        ids = details.prompt_token_ids if self.shows_ids else None
        return {"prompt_token_ids": ids, "prompt_logprobs": details.scores()}

    def _add_call(self, piece: ToolCall) -> dict[str, Any]:
        """Returns the piece as a delta."""
        function = {"name": piece.name, "arguments": piece.arguments}
        if not self._body.stream:
            self._arguments[piece.index].add(piece.arguments)
        if call := self._calls.get(piece.index):
            function = {"arguments": piece.arguments} if call["function"]["name"] else function
            call["function"]["name"] = call["function"]["name"] or piece.name
            return {"index": piece.index, "function": function}
        id_ = piece.id or f"call_{self.run.spec.id[:20]}_{self.index}_{piece.index}"
        call = {"index": piece.index, "id": id_, "type": "function", "function": function}
        self._calls[piece.index] = call | {"function": function.copy()}
        return call


def _heard(records: list[Record]) -> str:
    return "".join(
        cast(Text, to_chunk(record, "transcript")).text for record in records if record.kind == TEXT
    )


def _sounds(records: list[Record]) -> list[Audio]:
    return [cast(Audio, to_chunk(record, "audio")) for record in records]


async def _audio_head(pieces: list[str]) -> dict[str, Any]:
    transcript = "".join(pieces)
    id_ = await in_thread(lambda: audio_id(transcript)) if len(transcript) > 1 << 16 else audio_id(transcript)
    return {"id": id_, "expires_at": NEVER_EXPIRES}


async def _image_part(record: Record) -> dict[str, Any]:
    return {
        "type": "image_url",
        "image_url": {"url": await as_data_url(cast(Image, to_chunk(record, "image")))},
    }
