"""`routing: prefix` over three replicas of a stage that has a prefix cache, and works through one queue."""

import asyncio
import os
import random
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

import uvloop

from benchmarks.chat_stream import new_session
from benchmarks.direct import ROOT, as_file
from benchmarks.figures import Figure
from omnistage import Engine, Request, Text, Usage
from tests.running import up

CONVERSATIONS, TURNS, CLIENTS, REQUESTS = 9, 4, 12, 50
SYSTEM = {"role": "system", "content": "Be brief. " * 50}
_REQUEST_SECONDS = 0.01


class Cached(Engine):
    """A token is a character, and the cache holds whole messages."""

    def __init__(self) -> None:
        self._known: set[str] = set()
        self._device = asyncio.Lock()

    async def generate(self, request: Request) -> AsyncIterator[Text]:
        prefix, cached = "", 0
        for message in request.messages:
            prefix += message["content"]
            cached = len(prefix) if prefix in self._known else cached
            self._known.add(prefix)
        async with self._device:
            await asyncio.sleep(_REQUEST_SECONDS)
        yield Text(answer := "Just so. " * 10)
        self._known.add(prefix + answer)
        request.finish("stop", Usage(len(prefix), len(answer), cached))


@contextmanager
def _serving(routing: str, gateways: int) -> Iterator[str]:
    stage = {"name": "think", "output": "text", "replicas": 3, "routing": routing}
    spec = {
        "stages": [stage | {"python": {"class": f"{__name__}:Cached"}}],
        "gateway": {"replicas": gateways},
    }
    head = {"apiVersion": "omnistage.io/v1alpha1", "kind": "OmniPipeline", "metadata": {"name": "prefix"}}
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    with as_file(head | {"spec": spec}) as file, up(file, env=environment) as running:
        yield running.url


async def _ask(url: str, messages: list[Any]) -> Any:
    async with new_session() as session:  # a new connection may reach either gateway
        return await (await session.post(f"{url}/v1/chat/completions", json={"messages": messages})).json()


async def _cached_share(url: str, chance: random.Random) -> float:
    """Of the tokens that earlier turns had left in some replica's cache, past the system prompt."""
    found = possible = 0

    async def converse() -> None:
        nonlocal found, possible
        messages, before = [SYSTEM], 0
        for _ in range(TURNS):
            await asyncio.sleep(chance.uniform(0, _REQUEST_SECONDS))
            messages.append({"role": "user", "content": chance.randbytes(50).hex()})
            reply = await _ask(url, messages)
            messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
            found += max(0, reply["usage"]["prompt_tokens_details"]["cached_tokens"] - len(SYSTEM["content"]))
            possible += before
            before = reply["usage"]["total_tokens"] - len(SYSTEM["content"])

    for _ in range(10):
        await asyncio.gather(*(converse() for _ in range(CONVERSATIONS)))
    return 100 * found / possible


async def _throughput(url: str, is_same: bool) -> float:
    async def client() -> None:
        for _ in range(REQUESTS):
            await _ask(url, [SYSTEM, {"role": "user", "content": "Hi" if is_same else os.urandom(8).hex()}])

    start = monotonic()
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return CLIENTS * REQUESTS / (monotonic() - start)


def measure(rounds: int) -> Iterator[Figure]:
    chance = random.Random(0)
    with _serving("prefix", 1) as one, _serving("prefix", 2) as two, _serving("leastLoaded", 1) as plain:
        for name, url in (("one gateway", one), ("two gateways", two)):
            shares = [uvloop.run(_cached_share(url, chance)) for _ in range(rounds)]
            yield Figure(f"Cached tokens through {name}, of all", "%", shares, [100] * rounds, at_least=0.95)
        for name, is_same in (("first turn", True), ("system prompt", False)):
            pairs = [[uvloop.run(_throughput(url, is_same)) for url in (one, plain)] for _ in range(rounds)]
            ours, theirs = zip(*pairs, strict=True)
            yield Figure(f"Requests that share a {name}, `leastLoaded`", "/s", ours, theirs, at_least=0.95)
