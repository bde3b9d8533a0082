"""Stages that do no work, so that all that is measured is the way between them."""

from collections.abc import AsyncIterator
from functools import cache
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from benchmarks.load import source
from omnistage import Chunk, Engine, Request, Tensors, Text


@cache
def _payload(size: int) -> NDArray[np.uint8]:
    return np.ones(size, np.uint8)


class Source(Engine):
    """Reads `COUNT PACE` for text, or `tensors COUNT BYTES`."""

    max_concurrency = 2000

    async def generate(self, request: Request) -> AsyncIterator[Chunk]:
        async for order in request.input:
            if order.text.startswith("tensors"):
                count, size = map(int, order.text.split()[1:])
                for _ in range(count):
                    yield Tensors({"x": _payload(size)})
            else:
                async for text in source(order.text):
                    yield Text(text)


class Relay(Engine):
    """Passes text on. Of each tensor it notes the size and the time, and gives the notes at the end."""

    max_concurrency = 2000

    async def generate(self, request: Request) -> AsyncIterator[Chunk]:
        notes = []
        async for chunk in request.input:
            if isinstance(chunk, Text):
                yield chunk
            else:
                notes.append(Text(f"{chunk.tensors['x'].nbytes} {monotonic()}"))
        for note in notes:
            yield note
