"""vLLM-Omni's /v1/audio/speech/stream: text comes in pieces, and goes out as speech, whole or by sentence."""

import asyncio
from collections import deque
from itertools import count
from typing import Any, Literal

from aiohttp import WSCloseCode, web

from omnistage.gateway.media.audio_out import AudioEncoder
from omnistage.gateway.openai.speech import MAX_CHARACTERS, SpeechSettings, encoded, speech_request
from omnistage.gateway.openai.unknown_fields import parse_body
from omnistage.gateway.pipeline import PIPELINE, REQUEST_ID
from omnistage.gateway.realtime.outbox import ROOM_BYTES, Goodbye, Outbox, as_failure
from omnistage.gateway.server.budget import CLAIM, Claim
from omnistage.gateway.server.errors import invalid, unsupported
from omnistage.gateway.server.tasks import own_turn
from omnistage.sentences import Sentences
from omnistage.transport.codec import TEXT

_CHARACTERS_AT_ONCE = 2000
_FRAME_BYTES = 512 << 10
"""The `websockets` package refuses a message of over 1 MiB."""


class SpeechConfig(SpeechSettings, kw_only=True):
    type: str
    stream_audio: bool = False
    split_granularity: Literal["none", "sentence", "clause"] = "none"
    word_timestamps: bool = False


class SpeechStream:
    def __init__(self, request: web.Request, outbox: Outbox) -> None:
        request.app[PIPELINE].plan_route("speech", TEXT)
        self.outbox, self._request = outbox, request
        self.goodbye: Goodbye | None = None
        self._config: SpeechConfig | None = None
        self._config_size = 0
        self._sentences: Sentences | None = None
        """There while an utterance is open."""
        self._whole = ""
        self._waiting: deque[str | None] = deque()
        """What is being spoken, and what follows. None ends an utterance."""
        self._characters = 0
        """Of those, counting one for each end."""
        self._has_work, self._is_closing = asyncio.Event(), False
        self._speaking = asyncio.create_task(self._speak_all())

    @property
    def between_turns(self) -> bool:
        return not (self._sentences or self._waiting)

    @property
    def size(self) -> int:
        return 64 * self._characters + 4 * len(self._whole) + self._config_size

    def close(self) -> None:
        self._speaking.cancel()

    async def handle(self, fields: dict[str, Any], claim: Claim) -> None:
        type_, text = fields.get("type"), fields.get("text", "")
        if type_ == "session.config":
            self._configure(parse_body(self._request, fields, SpeechConfig), claim.size)
        elif type_ == "session.close":
            self._is_closing = True
            self._has_work.set()
        elif type_ not in ("input.text", "input.done"):
            raise invalid("type", "must be session.config, input.text, input.done or session.close")
        elif not self._config:
            raise invalid("type", "send session.config first")
        elif not isinstance(text, str) or self._characters + len(self._whole) + len(text) > MAX_CHARACTERS:
            raise invalid("text", f"must be a string, and at most {MAX_CHARACTERS:,} characters may wait")
        else:
            await self._write(self._config, text, type_ == "input.done")

    def _configure(self, config: SpeechConfig, size: int) -> None:
        self._request.app[PIPELINE].model_named(config.model)
        if not self.between_turns:
            raise invalid("type", "an utterance is under way: send input.done, and wait for session.done")
        if config.word_timestamps:
            raise unsupported("word_timestamps", "stages give no word times")
        if config.stream_audio and config.response_format != "pcm":
            raise invalid("stream_audio", "it needs the response_format pcm")
        self._config, self._config_size = config, size

    async def _write(self, config: SpeechConfig, text: str, is_last: bool) -> None:
        self._sentences = sentences = self._sentences or Sentences(config.split_granularity == "clause")
        if config.split_granularity == "none":
            self._whole += text
        else:
            for start in range(0, len(text), _CHARACTERS_AT_ONCE):
                self._enqueue(*sentences.feed(text[start : start + _CHARACTERS_AT_ONCE]))
                await own_turn()
        if is_last:
            self._enqueue(*filter(None, [self._whole.strip()]), *sentences.finish(), None)
            self._whole, self._sentences = "", None

    def _enqueue(self, *texts: str | None) -> None:
        self._waiting += texts
        self._characters += sum(len(text or " ") for text in texts)
        self._has_work.set()

    async def _speak_all(self) -> None:
        utterance, sentences = 0, count()
        while self._waiting or not self._is_closing:
            if not self._waiting:
                self._has_work.clear()
                await self._has_work.wait()
                continue
            if (text := self._waiting[0]) is None:
                self.outbox.send("session.done", utterance_index=utterance, total_sentences=next(sentences))
                utterance, sentences = utterance + 1, count()
            else:
                await self._speak(text, utterance_index=utterance, sentence_index=next(sentences))
            self._characters -= len(self._waiting.popleft() or " ")
        self.goodbye = WSCloseCode.OK, "the session has ended"

    async def _speak(self, text: str, **place: int) -> None:
        request, config, sent, failed = self._request, self._config, 0, False
        assert config
        id_ = "-".join([request[REQUEST_ID], *map(str, place.values())])
        format_, streamed = config.response_format or "wav", config.stream_audio
        encoder = AudioEncoder(format_, streamed, config.sample_rate)
        rate = {"sample_rate": config.sample_rate or 24_000} if format_ == "pcm" else {}
        self.outbox.send("audio.start", **place, sentence_text=text, format=format_, **rate)
        try:
            with request[CLAIM].part() as claim:
                ask = await speech_request(request, config, text, id_, streamed, claim)
                ask.priority = -bool(place["sentence_index"])  # its listener has begun
                async with request.app[PIPELINE].run(ask, claim) as run:
                    async for (part,) in encoded(run, encoder, claim):
                        sent += len(part)
                        for start in range(0, len(part), _FRAME_BYTES):
                            self.outbox.pass_on(bytes(part[start : start + _FRAME_BYTES]), is_binary=True)
                            await self.outbox.below(ROOM_BYTES)
        except Exception as error:
            failed = True
            self.outbox.send_error(as_failure(error, id_))
        self.outbox.send("audio.done", **place, total_bytes=sent, error=failed)
