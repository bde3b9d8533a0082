"""Two stages on GPUs whose costs are known, and clients that ask them for text or for speech."""

import asyncio
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import aiohttp

from e2e.product import pipeline, python_stage
from omnistage.bench import routes
from omnistage.bench.sweep import Refused, run_level

STAGES = """
import asyncio

import numpy as np

from omnistage import Audio, Engine, Text


class Think(Engine):
    async def generate(self, request):
        await asyncio.sleep(0.4)
        yield Text("Hello.")


class Speak(Engine):
    async def generate(self, request):
        await asyncio.sleep(2)
        yield Audio(np.zeros(240, "f4"), 24_000)
"""
CLIENTS = 24


def voice(think, speak, **spec):
    """A replica of `think` serves five requests a second, and one of `speak` serves one."""
    return pipeline(
        "p",
        python_stage("think", "Think", output="text", **think),
        python_stage("speak", "Speak", inputs=["think"], output="audio", **speak),
        stageDefaults={"gpu": {"count": 1}, "maxConcurrency": 2},
        **spec,
    )


def within_budget(gpus):
    scaled = {
        "autoscaling": {"maxReplicas": gpus, "behavior": {"scaleDown": {"stabilizationWindowSeconds": 10}}}
    }
    return voice(scaled, scaled, gpuBudget=gpus)


def ready_replicas(cluster, namespace):
    rows = cluster.get(namespace, "omnipipeline", "p").get("status", {}).get("stages", [])
    return tuple(row["readyReplicas"] for row in rows)


@dataclass
class Clients:
    speak: bool
    """Change it, and each client's next request follows."""
    answers: int = 0
    errors: Counter = field(default_factory=Counter)


@contextmanager
def clients_of(cluster, namespace, speak):
    """Each asks again as soon as it has its answer, and hangs up at the end. No request may fail."""
    clients, done = Clients(speak), threading.Event()

    async def keep_asking(session, url):
        while True:
            try:
                seen = await run_level(
                    session, url, routes.chat("hi", None, 8, clients.speak), 1, 1, lambda: None
                )
            except Refused as refusal:
                clients.errors[str(refusal)] += 1
                return
            clients.answers += len(seen.whole)
            clients.errors += seen.errors

    async def run(url):
        async with aiohttp.ClientSession() as session:
            asking = asyncio.gather(*(keep_asking(session, url) for _ in range(CLIENTS)))
            await asyncio.to_thread(done.wait)
            asking.cancel()
            with suppress(asyncio.CancelledError):
                await asking

    with cluster.forward(namespace, "p-gateway", "http") as url:
        thread = threading.Thread(target=asyncio.run, args=(run(url),))
        thread.start()
        try:
            yield clients
        finally:
            done.set()
            thread.join()
    assert not clients.errors, f"{clients.errors}, and {clients.answers} answers"
