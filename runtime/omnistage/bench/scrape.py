"""The /metrics of the gateways behind one address, each of which counts only its own requests."""

import asyncio
from collections.abc import Collection

import aiohttp

from omnistage.bench.findings import Counts, counts_in

Gateways = dict[float, Counts]
"""By the time at which each started."""
_STARTED = ("process_start_time_seconds", "")
_AT_ONCE, _LEAST_ROUNDS, _MOST_ROUNDS = 4, 3, 16


async def scrape(url: str, key: str | None, wanted: Collection[float] = ()) -> Gateways:
    """Those that new connections lead to. None if an ingress hides /metrics."""
    found: Gateways = {}

    async def read() -> None:
        try:
            async with session.get(f"{url}/metrics", raise_for_status=True) as response:
                counts = counts_in(await response.text())
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return
        found[counts.get(_STARTED, 0)] = counts

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(force_close=True),
        timeout=aiohttp.ClientTimeout(total=30),
        headers={"Authorization": f"Bearer {key}"} if key else {},
    ) as session:
        for round_ in range(1, _MOST_ROUNDS + 1):
            await asyncio.gather(*(read() for _ in range(_AT_ONCE)))
            if not found or (round_ >= _LEAST_ROUNDS and found.keys() >= set(wanted)):
                break
    return found


async def counts_since(before: Gateways, url: str, key: str | None) -> tuple[Counts, Counts]:
    """Then and now, over the gateways that answer both times."""
    after = await scrape(url, key, before)
    both = before.keys() & after.keys()
    return _added([before[each] for each in both]), _added([after[each] for each in both])


def _added(pages: list[Counts]) -> Counts:
    """Of a gauge, such as a stage's replicas, each gateway has the whole."""
    added: Counts = {}
    for page in pages:
        for (name, stage), count in page.items():
            so_far = added.get((name, stage), 0)
            is_counter = name.endswith(("_total", "_sum", "_count"))
            added[name, stage] = so_far + count if is_counter else max(so_far, count)
    return added
