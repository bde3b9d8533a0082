"""A gateway's /metrics, from behind a Service that may have several."""

import aiohttp

from omnistage.bench.findings import STARTED, Counts, counts_in

_TRIES = 50


async def scrape(url: str, key: str | None, earlier: Counts | None = None) -> Counts:
    """Of the gateway that gave `earlier`. Empty if that is gone, or if an ingress hides /metrics."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(force_close=True),
        timeout=aiohttp.ClientTimeout(total=30),
        headers={"Authorization": f"Bearer {key}"} if key else {},
    ) as session:
        for _ in range(_TRIES):
            try:
                async with session.get(f"{url}/metrics", raise_for_status=True) as response:
                    counts = counts_in(await response.text())
            except (aiohttp.ClientError, TimeoutError, ValueError):
                break
            if not earlier or counts.get(STARTED) == earlier.get(STARTED):
                return counts
    return {}
