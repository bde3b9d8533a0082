"""Streamed chat requests at one level of concurrency, and what their clients saw."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import aiohttp
from msgspec import json

from omnistage.playback import Playback

_PCM_BYTES_A_SECOND = 48_000


class Refused(Exception):
    """The request itself is at fault, so there is no point in going on."""


@dataclass
class Seen:
    first_text: list[float] = field(default_factory=list)
    first_audio: list[float] = field(default_factory=list)
    whole: list[float] = field(default_factory=list)
    tokens: int = 0
    underruns: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    seconds: float = 0


async def run_level(
    session: aiohttp.ClientSession,
    url: str,
    body: bytes,
    clients: int,
    requests: int,
    on_done: Callable[[], None],
) -> Seen:
    seen, turns, start = Seen(), iter(range(requests)), monotonic()

    async def client() -> None:
        for _ in turns:
            try:
                error = await _ask(session, url, body, seen)
            except (aiohttp.ClientError, TimeoutError) as failure:
                error = type(failure).__name__
            if error:
                seen.errors[error] += 1
            on_done()

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(clients):
                group.create_task(client())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    seen.seconds = monotonic() - start
    return seen


async def _ask(session: aiohttp.ClientSession, url: str, body: bytes, seen: Seen) -> str | None:
    start, playback = monotonic(), Playback()
    first_text = first_audio = None
    tokens = 0
    headers = {"Content-Type": "application/json"}
    async with session.post(f"{url}/v1/chat/completions", data=body, headers=headers) as response:
        if 400 <= response.status < 500 and response.status != 429:
            raise Refused(f"{response.status}: {await _message(response)}")
        if response.status != 200:
            return f"HTTP {response.status}"
        async for line in response.content:
            if line.startswith(b"data: [DONE]"):
                break
            if not line.startswith(b"data: "):
                continue
            event: dict[str, Any] = json.decode(line[6:])
            if "error" in event:
                return str(event["error"].get("code") or "an error in the stream")
            tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
            delta = event["choices"][0]["delta"] if event["choices"] else {}
            audio = (
                delta.get("content")
                if event.get("modality") == "audio"
                else (delta.get("audio") or {}).get("data")
            )
            if audio:
                first_audio = first_audio or monotonic() - start
                playback.add(len(audio) * 3 / 4 / _PCM_BYTES_A_SECOND, monotonic())
            elif delta.get("content"):
                first_text = first_text or monotonic() - start
        else:
            return "a stream with no end"
        await response.read()  # so that the connection is used again
    seen.whole.append(monotonic() - start)
    seen.first_text += [first_text] if first_text else []
    seen.first_audio += [first_audio] if first_audio else []
    seen.tokens += tokens
    seen.underruns += playback.underruns
    return None


async def _message(response: aiohttp.ClientResponse) -> str:
    try:
        return str((await response.json())["error"]["message"])
    except (aiohttp.ContentTypeError, ValueError, KeyError, TypeError):
        return response.reason or ""
