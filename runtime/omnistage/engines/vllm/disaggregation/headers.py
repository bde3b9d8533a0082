"""The first chunk of a helper stage's stream, which says what its tensors are."""

from typing import Any

import msgspec
from msgspec import Struct

from omnistage.chunks import Data

KEY = "omnistage.vllm"
FIRST_BLOCK = "first"
"""In a chunk of blocks, beside each rank's."""


class Header(Struct, tag=True):
    signature: dict[str, Any]
    """What both sides must have in common."""
    weights: str


class Encoded(Header):
    """A `Tensors` chunk follows for each picture, named by its hash."""


class Prefilled(Header):
    """`Tensors` chunks follow, each with the next few blocks of every rank as rows of bytes."""

    prompt: str
    """A digest of it."""
    chunks_read: int
    """Once the next stage has as many of its inputs, it has the whole prompt."""
    tokens: int = 0
    layouts: list[str] = []
    """How each rank keeps a block."""
    params: dict[str, Any] | None = None
    """In place of the blocks, the `kv_transfer_params` of one of vLLM's own connectors."""
    sources: dict[str, int] | None = None
    """`chunks_read` by the stage that yielded them, for a next stage that has other inputs too."""
    chunk_blocks: int = 0
    """How many a chunk holds, so that the next stage can skip those that its prefix cache has."""


def as_chunk(header: Header) -> Data:
    return Data({KEY: msgspec.to_builtins(header)})


def read_header(chunk: Data) -> Encoded | Prefilled | None:
    if not isinstance(chunk.json, dict) or KEY not in chunk.json:
        return None
    header: Encoded | Prefilled = msgspec.convert(chunk.json[KEY], Encoded | Prefilled)
    return header
