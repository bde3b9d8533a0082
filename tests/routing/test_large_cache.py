"""A KV cache of many times a stream's budget, between stand-ins for a prefill and a decode engine."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from omnistage import Engine, Tensors, Text
from omnistage.worker import inbox
from omnistage.worker.service import Limits
from tests.simulation import World, pipeline_of, texts

PIECE, PIECES, STALL = 1 << 17, 64, 0.1
LIMITS = Limits(log_bytes=8 * PIECE, pod_bytes=32 * PIECE, stall_seconds=STALL)


class Prefill(Engine):
    def __init__(self, blocks):
        self.blocks = blocks

    async def generate(self, request):
        (pieces,) = [int(chunk.text) async for chunk in request.input]
        await self.blocks.acquire()
        try:
            for offset in range(pieces):
                if offset >= request.wanted_from:
                    yield Tensors({"0": np.zeros(PIECE, np.uint8)})
        finally:
            self.blocks.release()


class Decode(Engine):
    """Answers with the number of pieces that it was given."""

    def __init__(self, gates):
        self.gates = gates

    async def generate(self, request):
        await self.gates.room.wait()
        request.skip_input("prefill", self.gates.cached)
        pieces = sum([isinstance(chunk, Tensors) async for chunk in request.input])
        self.gates.loaded += 1
        await self.gates.answer.wait()
        yield Text(str(pieces))


@pytest.fixture(params=range(3))
async def world(request, monkeypatch):
    """`prefill` has blocks for two prompts at once."""
    monkeypatch.setattr(inbox, "WINDOW", PIECE)
    pipeline = pipeline_of(
        {"name": "prefill", "vllm": {"model": "m", "role": "prefill"}},
        {"name": "decode", "inputs": ["prefill"], "output": "text", "vllm": {"model": "m", "role": "decode"}},
    )
    gates = SimpleNamespace(room=asyncio.Event(), answer=asyncio.Event(), loaded=0, cached=0)
    engines = {"prefill": lambda: Prefill(asyncio.Semaphore(2)), "decode": lambda: Decode(gates)}
    world = World(pipeline, engines, request.param, limits=LIMITS)
    world.gates, world.prefill = gates, world.workers["prefill:0"]
    await world.settle()
    yield world
    await world.assert_all_released()


def ask(world, pieces):
    return asyncio.create_task(texts(world.start(str(pieces))))


async def answers(world, *asked):
    world.gates.room.set()
    world.gates.answer.set()
    await world.finish(*asked)
    return [int(*each.result()["text"]) for each in asked]


async def test_a_large_cache_waits_for_a_busy_decode(world):
    large = ask(world, PIECES)
    await world.finish(asyncio.sleep(4 * STALL))
    small = ask(world, 2)
    await world.until(lambda: [job.running for job in world.prefill.jobs.values()] == [True, False])
    assert world.prefill.held_bytes < LIMITS.log_bytes + 4 * PIECE
    assert await answers(world, large, small) == [PIECES, 2]


@pytest.mark.parametrize("pieces", [6, PIECES])
async def test_what_decode_has_is_neither_sent_nor_held(world, pieces):
    world.gates.cached = pieces - 2
    asked = ask(world, pieces)
    await world.finish(asyncio.sleep(STALL / 2))
    assert await answers(world, asked) == [3], "with the one that was on its way"


async def test_a_cache_that_holds_up_other_prompts_is_cut_short(world, caplog):
    asked = [ask(world, PIECES), ask(world, PIECES), ask(world, 2)]
    await world.until(lambda: [job.running for job in world.prefill.jobs.values()][2:] == [False])
    *large, small = await answers(world, *asked)
    assert (8 <= min(large) < PIECES, small) == (True, 2)
    assert "the next stage computes the rest" in caplog.text


async def test_a_request_outlives_a_decode_that_has_read_a_large_cache(world):
    world.gates.room.set()
    asked = [ask(world, PIECES), ask(world, 2)]
    await world.until(lambda: world.gates.loaded == 2)
    world.start_worker(world.kill("decode:1"))
    assert await answers(world, *asked) == [0, 2]


async def test_caches_that_have_been_read_do_not_fill_the_prefill_replica(world):
    world.gates.room.set()
    asked = []
    for _ in range(10):
        asked.append(ask(world, 7))
        await world.until(lambda: world.gates.loaded == len(asked))
    assert world.prefill.held_bytes <= LIMITS.pod_bytes / 2
    assert await answers(world, *asked) == [7] * 10
