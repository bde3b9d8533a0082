"""The things that stages yield and read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(slots=True)
class Chunk:
    kind: ClassVar[str]
    """The name of this type in a stage's `accepts`."""

    source: str = field(default="", kw_only=True, compare=False)
    """The stage that yielded it, or `request`. The runtime sets it on arrival."""


@dataclass(slots=True)
class Text(Chunk):
    kind = "text"
    text: str
    token_ids: Sequence[int] = field(default=(), kw_only=True, compare=False)
    """The tokens that a language model generated since its last chunk."""
    logprobs: Sequence[Mapping[str, Any]] = field(default=(), kw_only=True, compare=False)
    """If the client asked: an item of OpenAI's `logprobs.content` for each of those tokens."""


@dataclass(slots=True)
class Reasoning(Chunk):
    """A model's thinking, which is no part of its answer and is never spoken."""

    kind = "reasoning"
    text: str
    token_ids: Sequence[int] = field(default=(), kw_only=True, compare=False)


@dataclass(slots=True)
class ToolCall(Chunk):
    """A call, or a piece of one: pieces with the same `index` join their `arguments`."""

    kind = "toolCall"
    name: str = ""
    arguments: str = ""
    id: str = ""
    index: int = 0


@dataclass(slots=True)
class Data(Chunk):
    kind = "data"
    json: Any


@dataclass(slots=True, eq=False, init=False)
class Audio(Chunk):
    """Mono float32 samples in [-1, 1]."""

    kind = "audio"
    samples: NDArray[np.float32]
    sample_rate: int

    def __init__(self, samples: ArrayLike, sample_rate: int, *, source: str = "") -> None:
        array = np.asarray(samples)
        if array.ndim != 1:
            raise ValueError(f"Audio is mono: samples must have one dimension, not the shape {array.shape}")
        if array.dtype.kind != "f" and hasattr(samples, "dtype"):
            raise ValueError(f"Audio samples are floats in [-1, 1], not {array.dtype}: scale them first")
        if not 1_000 <= sample_rate <= 768_000:
            raise ValueError(f"Audio sample_rate must be from 1000 to 768000 Hz, not {sample_rate}")
        self.samples = array.astype(np.float32, copy=False)
        self.sample_rate = int(sample_rate)
        self.source = source

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate


@dataclass(slots=True, eq=False)
class Image(Chunk):
    """uint8 pixels, height by width by RGB or RGBA."""

    kind = "image"
    pixels: NDArray[np.uint8]

    def __post_init__(self) -> None:
        self.pixels = _pixels(self.pixels, "Image", "(height, width, 3 or 4)", 3)


@dataclass(slots=True, eq=False)
class Video(Chunk):
    """uint8 frames, count by height by width by RGB or RGBA."""

    kind = "video"
    frames: NDArray[np.uint8]
    fps: float

    def __post_init__(self) -> None:
        self.frames = _pixels(self.frames, "Video", "(frames, height, width, 3 or 4)", 4)


@dataclass(slots=True, eq=False)
class Tensors(Chunk):
    """NumPy or torch arrays by name. They must not change once yielded: they are sent without a copy."""

    kind = "tensors"
    tensors: Mapping[str, Any]


def _pixels(value: ArrayLike, what: str, shape: str, dimensions: int) -> NDArray[np.uint8]:
    array = np.asarray(value)
    if array.dtype != np.uint8 or array.ndim != dimensions or array.shape[-1] not in (3, 4):
        raise ValueError(f"{what} takes uint8 of the shape {shape}, not {array.dtype} of {array.shape}")
    return array
