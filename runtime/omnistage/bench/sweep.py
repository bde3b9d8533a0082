"""Streamed requests at one level of concurrency, and what their clients saw."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

import aiohttp

from omnistage.bench.routes import Broken, Probe
from omnistage.playback import Playback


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
    probe: Probe,
    clients: int,
    requests: int,
    on_done: Callable[[], None],
) -> Seen:
    seen, turns, start = Seen(), iter(range(requests)), monotonic()

    async def client() -> None:
        for _ in turns:
            try:
                error = await _ask(session, url, probe, seen)
            except Broken as broken:
                error = str(broken)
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


async def _ask(session: aiohttp.ClientSession, url: str, probe: Probe, seen: Seen) -> str | None:
    start, playback = monotonic(), Playback()
    first_text = first_audio = None
    tokens = 0
    async with session.post(url + probe.path, data=probe.body()) as response:
        if 400 <= response.status < 500 and response.status != 429:
            raise Refused(f"{response.status}: {await _message(response)}")
        if response.status != 200:
            return f"HTTP {response.status}"
        async for piece in probe.pieces(response):
            tokens = piece.tokens or tokens
            if piece.audio_seconds:
                first_audio = first_audio or monotonic() - start
                playback.add(piece.audio_seconds, monotonic())
            elif piece.has_text:
                first_text = first_text or monotonic() - start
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
