"""Many requests through a pipeline whose workers keep being killed. Fails on a hang, an error or a leak."""

import asyncio
import os
import random
import re
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from time import monotonic
from typing import Any, cast

import aiohttp
import click
import httpx
import psutil
import uvloop

from benchmarks.chat_stream import new_session, texts
from benchmarks.direct import ROOT, as_file, relay
from omnistage import Engine, Request, Text
from tests.running import Running, up, wait_for

WORDS = 8
_GAUGES = (
    *("requests_active", "gateway_held_bytes", "stage_waiting"),
    *("worker_slots_busy", "worker_streams", "worker_held_bytes"),
)


class Spell(Engine):
    deterministic = True

    async def generate(self, request: Request) -> AsyncIterator[Text]:
        async for chunk in request.input:
            for number in range(WORDS if chunk.source == "request" else 1):
                if number % 4 == 1:
                    await asyncio.sleep(0.005)  # so that kills find streams half done
                yield Text(f"{chunk.text}{number}")


def _document() -> dict[str, Any]:
    document = relay(3)
    for stage in document["spec"]["stages"]:
        stage |= {"python": {"class": "benchmarks.soak:Spell"}, "replicas": 2, "maxConcurrency": 64}
    return document


async def _load(running: Running, requests: int, victims: list[str], tally: Counter[str]) -> None:
    choose, numbers = random.Random(requests), iter(range(requests))

    async def ask(session: aiohttp.ClientSession, number: int) -> str:
        expected, got = [f"q{number}-{word}00" for word in range(WORDS)], []
        hang_up_at = choose.randrange(1, WORDS) if choose.random() < 0.1 else None
        async with (
            asyncio.timeout(30),
            aclosing(cast(Any, texts(session, running.url, f"q{number}-"))) as stream,
        ):
            async for text in stream:
                got.append(text)
                if len(got) == hang_up_at:
                    return "hung up" if got == expected[:hang_up_at] else "wrong"
        return "right" if got == expected else "wrong"

    async def client(session: aiohttp.ClientSession) -> None:
        for number in numbers:
            try:
                tally[await ask(session, number)] += 1
            except TimeoutError:
                tally["hang"] += 1
            except (aiohttp.ClientError, KeyError):
                tally["error"] += 1

    async def kill() -> None:
        while True:
            await asyncio.sleep(10)
            with suppress(psutil.NoSuchProcess):
                psutil.Process(running.pids()[choose.choice(victims)]).kill()
                tally["kills"] += 1

    killer = asyncio.create_task(kill())
    async with new_session() as session:
        await asyncio.gather(*(client(session) for _ in range(48)))
    killer.cancel()


def _gauges(running: Running) -> float:
    total = 0.0
    for pid in running.pids().values():
        for connection in psutil.Process(pid).net_connections():
            if connection.status == psutil.CONN_LISTEN:
                with suppress(httpx.TransportError):  # a worker's other port is ZMQ's
                    page = httpx.get(f"http://127.0.0.1:{cast(Any, connection.laddr).port}/metrics").text
                    values = re.findall(rf"^omnistage_(?:{'|'.join(_GAUGES)})\b.* (\S+)$", page, re.M)
                    assert len(values) >= 3
                    total += sum(map(float, values))
    return total


@click.command(help=__doc__)
@click.option("--requests", default=100_000, show_default=True)
def main(requests: int) -> None:
    tally: Counter[str] = Counter()
    with as_file(_document()) as file, up(file, env=os.environ | {"PYTHONPATH": str(ROOT)}) as running:
        # One replica of each stage is spared, since a restart would hide a leak.
        victims = [name for name in running.pids() if name.endswith(".1")]
        spared = {name: psutil.Process(pid) for name, pid in running.pids().items() if name not in victims}
        start, sizes = monotonic(), []
        for share in (requests // 5, requests - requests // 5):
            uvloop.run(_load(running, share, victims, tally))
            sizes.append({name: process.memory_info().rss for name, process in spared.items()})
        seconds = monotonic() - start
        running.wait_until_ready()
        wait_for(lambda: _gauges(running) == 0, what=lambda: "every gauge to be 0")
        page = httpx.get(f"{running.url}/metrics").text
    moved = sum(map(float, re.findall(r"^omnistage_failovers_total.* (\S+)$", page, re.M)))
    growth = max(sizes[1][name] / sizes[0][name] for name in spared) - 1
    print(f"{requests:,} requests in {seconds:.0f} s: {dict(tally)}, {moved:.0f} failovers, every gauge at 0")
    print(f"The most that a process's memory grew after the first fifth: {growth:+.1%}")
    sys.exit(bool(tally["hang"] or tally["wrong"] or tally["error"] or growth > 0.1))


if __name__ == "__main__":
    main()
