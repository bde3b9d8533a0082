"""What a conductor and a member send each other, as chunks. The frames are vLLM's msgpack, never a pickle.

A member's payloads for the next stage are `Tensors` and its outputs are `Data`, so that each reader of its
stream takes only its own.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import convert

from omnistage.chunks import Data, Tensors

Frame = bytes | bytearray | memoryview
Verb = Literal["add", "abort", "hold", "spoke"]
"""`hold` keeps a slot for a session, over all of its requests, and is answered with an output of no frames.
`spoke` says how many seconds of speech the stage's latest work has made."""
FORCED_TOKENS = "omnistage_forced_tokens"
"""In a request's `extra_args`: the tokens that its answer begins with."""


def order(verb: Verb, frames: Sequence[Frame]) -> Tensors:
    return Tensors({f"{verb} {place}": np.frombuffer(frame, np.uint8) for place, frame in enumerate(frames)})


def read_order(chunk: Tensors) -> tuple[str, list[memoryview]]:
    return next(iter(chunk.tensors)).split()[0], [array.data for array in chunk.tensors.values()]


def output(frames: Sequence[Frame]) -> Data:
    return Data(frames)


def read_output(chunk: Data) -> list[bytearray]:
    return convert(chunk.json, list[bytearray])
