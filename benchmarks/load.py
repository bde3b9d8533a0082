"""The work that every relay gets. Standard library only, since the peers' environment runs it too."""

import asyncio
import json
import random
from collections.abc import AsyncIterator, Callable, Sequence
from statistics import median
from time import monotonic
from typing import Any

Stream = Callable[[str], AsyncIterator[str]]
"""Takes what `source` takes, and gives its chunks after two more stages."""

CHUNKS_A_REQUEST = 100
PACE = 0.05
SECONDS = 4


async def source(order: str) -> AsyncIterator[str]:
    """`order` is a count and a pace. Each chunk is its time of making, on a clock that processes share."""
    count, pace = map(float, order.split())
    start = monotonic()
    for number in range(int(count)):
        if pace and number:
            await asyncio.sleep(start + number * pace - monotonic())
        yield f"{monotonic():.6f}"


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]


async def chunks_a_second(stream: Stream, streams: int = 32, seconds: float = SECONDS) -> float:
    start = monotonic()

    async def client() -> int:
        total = 0
        while monotonic() < start + seconds:
            count = len([chunk async for chunk in stream(f"{CHUNKS_A_REQUEST} 0")])
            assert count == CHUNKS_A_REQUEST, f"{count} chunks came"
            total += count
        return total

    return sum(await asyncio.gather(*(client() for _ in range(streams)))) / (monotonic() - start)


async def first_chunk_ms(stream: Stream) -> float:
    waits = []
    for _ in range(100):
        start = monotonic()
        arrivals = [monotonic() async for _ in stream("1 0")]
        waits.append(arrivals[0] - start)
        await asyncio.sleep(0.01)
    return 1000 * median(waits)


async def paced(stream: Stream, streams: int, seconds: float = SECONDS) -> tuple[float, float]:
    """In ms: the 99th percentile of a chunk's delay, and how late the worst stream ended."""
    count, delays, choose = int(seconds / PACE), [], random.Random(0)

    async def client(pause: float) -> float:
        await asyncio.sleep(pause)
        start = monotonic()
        own = [monotonic() - float(chunk) async for chunk in stream(f"{count} {PACE}")]
        assert len(own) == count
        delays.extend(own[1:])  # the first chunk's delay is the time to set the stream up
        return monotonic() - start - (count - 1) * PACE

    behind = await asyncio.gather(*(client(choose.random()) for _ in range(streams)))
    return 1000 * percentile(delays, 0.99), 1000 * max(behind)


async def measure(stream: Stream, prefix: str = "", crowd: bool = False) -> None:
    await chunks_a_second(stream, seconds=1)
    figures: dict[str, Any] = {
        "first_ms": await first_chunk_ms(stream),
        "chunks_s": await chunks_a_second(stream),
        "p99_ms": (await paced(stream, 50))[0],
    }
    if crowd:
        figures["behind_ms"] = (await paced(stream, 1000, 10))[1]
    report({prefix + name: value for name, value in figures.items()})


def report(figures: dict[str, float]) -> None:
    print("\nFIGURES", json.dumps(figures), flush=True)
