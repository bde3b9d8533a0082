"""`task: transcription`: the whole recording to the server, and its text back as it comes."""

import asyncio
import io
import wave
from collections.abc import AsyncGenerator, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import soxr
from aiohttp import FormData

from omnistage.chunks import Audio, Chunk, Data, Text
from omnistage.engine import Request, RequestError
from omnistage.engines.openai.server import Server
from omnistage.sampling import TRANSCRIPTION_SETTINGS

SETTINGS = TRANSCRIPTION_SETTINGS
_RATE = 16_000
_MOST_SAMPLES = 1 << 27


async def transcribe(server: Server, request: Request, fields: dict[str, Any]) -> AsyncGenerator[Chunk, None]:
    sounds, samples = [], 0
    async for chunk in request.input:
        if (samples := samples + len(chunk.samples)) > _MOST_SAMPLES:
            raise RequestError("the recording is too long", param="file")
        sounds.append(chunk)
    file = await asyncio.to_thread(_as_wav, sounds)
    translates = fields.pop("task", None) == "translate"
    if fields.pop("timestamps", False):
        fields["response_format"] = "verbose_json"
    elif not translates:  # which OpenAI does not stream
        fields["stream"] = "true"

    def form() -> FormData:
        data = FormData({name: str(value) for name, value in fields.items()})
        data.add_field("file", io.BytesIO(file), filename="speech.wav", content_type="audio/wav")
        return data

    streamed = ended = False
    async with server.post(
        request, "/audio/translations" if translates else "/audio/transcriptions", form
    ) as response:
        async for event in server.events(response):
            choice = (event.get("choices") or [{}])[0]  # vLLM's events are like a chat's
            ended = ended or "text" in event or bool(choice.get("finish_reason"))
            delta = event.get("delta") or choice.get("delta", {}).get("content")
            if text := delta or (not streamed and event.get("text")):
                yield Text(text if streamed else text.lstrip())
                streamed = True
            for detail in _details(event):
                yield Data(detail)
    if not ended:
        raise server.fault("broke off its answer")


def _as_wav(sounds: list[Audio]) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, _RATE, 0, "NONE", ""))
        for rate, alike in groupby(sounds, lambda sound: sound.sample_rate):
            samples = soxr.resample(np.concatenate([sound.samples for sound in alike]), rate, _RATE)
            writer.writeframes((np.nan_to_num(samples).clip(-1, 1) * 32767).round().astype("<i2").tobytes())
    return file.getvalue()


def _details(event: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if language := event.get("language"):
        yield {"language": language}
    for segment in event.get("segments") or ():
        yield {"segment": {key: segment[key] for key in ("start", "end", "text")}}
