"""A streamed request to each route that can be loaded, and how to read its answer."""

from base64 import b64encode
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp
from msgspec import json

_PCM_BYTES_A_SECOND = 48_000


class Broken(Exception):
    """An answer failed after it had begun."""


class Piece(NamedTuple):
    has_text: bool = False
    audio_seconds: float = 0
    tokens: int = 0


@dataclass
class Probe:
    path: str
    body: Callable[[], Any]
    """Made anew for each request, since a form can be sent once."""
    pieces: Callable[[aiohttp.ClientResponse], AsyncIterator[Piece]]


def chat(prompt: str, recording: bytes | None, max_tokens: int, speaks: bool) -> Probe:
    content: Any = prompt
    if recording is not None:
        content = [{"type": "input_audio", "input_audio": {"data": b64encode(recording).decode()}}]
    body = {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if speaks:
        body |= {"modalities": ["text", "audio"], "audio": {"format": "pcm16"}}
    return Probe("/v1/chat/completions", _as_json(body), _events)


def speech(text: str) -> Probe:
    body = {"input": text, "response_format": "pcm", "stream_format": "audio"}
    return Probe("/v1/audio/speech", _as_json(body), _pcm)


def transcription(recording: bytes) -> Probe:
    def form() -> aiohttp.FormData:
        data = aiohttp.FormData({"stream": "true", "stream_include_usage": "true"})  # a chat's events
        data.add_field("file", recording, filename="recording")
        return data

    return Probe("/v1/audio/transcriptions", form, _events)


def _as_json(body: dict[str, Any]) -> Callable[[], aiohttp.BytesPayload]:
    encoded = json.encode(body)
    return lambda: aiohttp.BytesPayload(encoded, content_type="application/json")


async def _pcm(response: aiohttp.ClientResponse) -> AsyncIterator[Piece]:
    async for block in response.content.iter_any():
        yield Piece(audio_seconds=len(block) / _PCM_BYTES_A_SECOND)


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[Piece]:
    async for line in response.content:
        if line.startswith(b"data: [DONE]"):
            await response.read()  # so that the connection is used again
            return
        if not line.startswith(b"data: "):
            continue
        event: dict[str, Any] = json.decode(line[6:])
        if "error" in event:
            raise Broken(event["error"].get("code") or "an error in the stream")
        delta = event["choices"][0]["delta"] if event["choices"] else {}
        is_omni_audio = event.get("modality") == "audio"
        if audio := delta.get("content") if is_omni_audio else (delta.get("audio") or {}).get("data"):
            yield Piece(audio_seconds=len(audio) * 3 / 4 / _PCM_BYTES_A_SECOND)
        else:
            yield Piece(bool(delta.get("content")), 0, (event.get("usage") or {}).get("completion_tokens", 0))
    raise Broken("a stream with no end")
