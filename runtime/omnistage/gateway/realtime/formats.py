"""Audio as a realtime connection carries it: 16-bit PCM at 24 kHz, or a telephone's G.711 at 8 kHz."""

import base64
from collections.abc import Sequence
from functools import cache
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from omnistage.chunks import Audio
from omnistage.gateway.audio_out import AudioEncoder
from omnistage.gateway.errors import invalid

_G711_RATE = 8000


class Format(Struct, forbid_unknown_fields=True, omit_defaults=True):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] | None = None
    rate: Literal[24000] | None = None

    def __post_init__(self) -> None:
        self.type = self.type or "audio/pcm"
        if self.type == "audio/pcm":
            self.rate = 24000
        elif self.rate:
            raise ValueError("G.711 is always at 8 kHz, and takes no rate")

    @property
    def sample_rate(self) -> int:
        return self.rate or _G711_RATE

    @property
    def bytes_a_second(self) -> int:
        return 2 * self.rate if self.rate else _G711_RATE

    def decode(self, data: bytes) -> NDArray[np.int16]:
        if self.rate:
            return np.frombuffer(data, "<i2")
        return _levels(self.type)[np.frombuffer(data, np.uint8)]


class Encoder:
    def __init__(self, format_: Format) -> None:
        self._format = format_
        self._pcm = AudioEncoder("pcm16", streamed=True, rate=format_.sample_rate)

    async def add(self, chunks: Sequence[Audio]) -> bytes:
        return self._encode(await self._pcm.add(chunks))

    async def finish(self) -> bytes:
        return self._encode(await self._pcm.finish())

    def _encode(self, pcm: bytes) -> bytes:
        if self._format.rate:
            return pcm
        return _codes(self._format.type)[np.frombuffer(pcm, "<i2").astype(np.int32) + 32768].tobytes()


def from_base64(text: str, param: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise invalid(param, "this is not valid base64", "invalid_value") from None


def as_audio(samples: NDArray[np.int16], rate: int) -> Audio:
    return Audio(samples / np.float32(32768), rate)


@cache
def _levels(law: str) -> NDArray[np.int16]:
    """The sample that each byte stands for: a sign, three bits of exponent and four of mantissa."""
    code = np.arange(256) ^ (0xFF if law == "audio/pcmu" else 0xD5)
    exponent, mantissa = code >> 4 & 7, code & 15
    if law == "audio/pcmu":
        size = ((8 * mantissa + 132) << exponent) - 132
    else:
        size = np.where(exponent, (8 * mantissa + 132) << exponent, 16 * mantissa + 8)
    return np.where(code & 128, -size, size).astype(np.int16)


@cache
def _codes(law: str) -> NDArray[np.uint8]:
    """The nearest byte for each sample, from -32768 up."""
    order = np.argsort(_levels(law), kind="stable")
    levels = _levels(law)[order].astype(float)
    borders = (levels[:-1] + levels[1:]) / 2
    return order[np.searchsorted(borders, np.arange(-32768, 32768), side="right")].astype(np.uint8)
