"""`task: speech`: a request for each sentence as soon as it is whole, and its sound as it arrives."""

import asyncio
import struct
from collections.abc import AsyncGenerator
from typing import Any

import numpy as np
from aiohttp import StreamReader

from omnistage.chunks import Audio, Chunk
from omnistage.engine import Request
from omnistage.engines.openai.server import Server
from omnistage.sentences import sentences_in

SETTINGS = frozenset(
    ["instructions", "language", "ref_audio", "ref_text", "seed", "speed", "task_type", "voice"]
)
_LONGEST_HEADER = 1 << 20


async def speak(server: Server, request: Request, fields: dict[str, Any]) -> AsyncGenerator[Chunk, None]:
    async for sentence in sentences_in(request.input):
        # Raw PCM would not say its rate.
        body = {"voice": "alloy", **fields, "input": sentence, "response_format": "wav"}
        async with server.post(request, "/audio/speech", body) as response:
            try:
                channels, rate, left = await _header(response.content)
            except (ValueError, struct.error, asyncio.IncompleteReadError):
                raise server.fault("sent something other than a WAV file of 16 bits") from None
            rest = b""
            async for block in response.content.iter_any():
                data, left = rest + block[:left], max(0, left - len(block))
                whole = len(data) - len(data) % (2 * channels)
                if whole:
                    yield Audio(
                        np.frombuffer(data[:whole], "<i2").reshape(-1, channels).mean(1) / 32768, rate
                    )
                rest = data[whole:]


async def _header(stream: StreamReader) -> tuple[int, int, int]:
    """The channels, the rate and the samples' bytes. `wave` cannot read a file that is still arriving."""
    riff, _, wave = struct.unpack("<4sI4s", await stream.readexactly(12))
    channels = rate = bits = 0
    while (riff, wave) == (b"RIFF", b"WAVE"):
        name, size = struct.unpack("<4sI", await stream.readexactly(8))
        if name == b"data" and channels and bits == 16:
            return channels, rate, size or 1 << 32  # a stream may leave it at 0
        if size > _LONGEST_HEADER or name == b"data":
            break
        content = await stream.readexactly(size + size % 2)
        if name == b"fmt ":
            channels, rate, bits = struct.unpack_from("<2xHI6xH", content)
    raise ValueError
