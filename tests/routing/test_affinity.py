"""`routing: prefix`"""

import asyncio
from collections import Counter

import pytest

from omnistage import Engine, Text
from omnistage.gateway import openings
from omnistage.routing.affinity import Affinity
from tests.simulation import World, pipeline_of, texts

SYSTEM = {"role": "system", "content": "Be brief. " * 1000}


class Hold(Engine):
    def __init__(self, gate):
        self.gate = gate

    async def generate(self, request):
        await self.gate.wait()
        yield Text("done")


async def world_of(replicas, routing="prefix", **fields):
    gate = asyncio.Event()
    stage = {"name": "think", "output": "text", "replicas": replicas, "routing": routing, **fields}
    world = World(pipeline_of(stage), {"think": lambda: Hold(gate)}, gateways=2)
    await world.settle()
    return world, gate


def start(world, key, gateway=0, is_new=False):
    run = world.start("", gateway=gateway, affinity=Affinity(key, is_new))
    return run, (replica := run.placements["think"].replica) and replica.address


async def home_of(world, key, gateway=0):
    run, address = start(world, key, gateway)
    run.close()
    await world.settle()
    return address


async def test_gateways_agree_and_a_new_replica_takes_only_its_share():
    world, _ = await world_of(3)
    keys = [str(number) for number in range(100)]
    before = [await home_of(world, key) for key in keys]
    assert before == [await home_of(world, key, gateway=1) for key in keys]
    assert min(Counter(before).values()) >= 20
    world.start_worker(world.pipeline.stages[0])
    await world.settle()
    moved = [new for key, old in zip(keys, before, strict=True) if (new := await home_of(world, key)) != old]
    assert len(set(moved)) == 1
    assert not set(moved) & set(before)
    assert 15 <= len(moved) <= 35


@pytest.mark.parametrize(("routing", "homes"), [("prefix", 1), ("leastLoaded", 3)])
async def test_only_prefix_routing_keeps_a_conversation_at_home(routing, homes):
    world, _ = await world_of(3, routing)
    assert len({await home_of(world, "one") for _ in range(6)}) == homes


async def test_requests_that_share_one_opening_are_spread_evenly():
    world, _ = await world_of(3)
    assert sorted(Counter(start(world, "all")[1] for _ in range(30)).values()) == [10, 10, 10]


@pytest.mark.parametrize(("is_new", "most"), [(True, 2), (False, 8)])
async def test_load_is_bounded_even_if_all_prefer_one_replica(is_new, most):
    world, _ = await world_of(2)
    homes = {str(number): await home_of(world, str(number)) for number in range(40)}
    keys = [key for key in homes if homes[key] == homes["0"]]
    placed = [start(world, key, is_new=is_new)[1] for key in keys[: most + 1]]
    assert [address == homes["0"] for address in placed] == [True] * most + [False]


async def test_a_request_never_waits_for_its_replica_while_another_is_free():
    world, gate = await world_of(2, maxConcurrency=1)
    runs, addresses = zip(*(start(world, "one") for _ in range(3)), strict=True)
    assert len(set(addresses[:2])) == 2
    assert addresses[2] is None
    gate.set()
    assert await world.finish(*map(texts, runs)) == [{"text": ["done"]}] * 3
    await world.assert_all_released()


def key(*turns, session=None):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    return openings.of_messages([SYSTEM, *messages], session).key


def test_a_conversation_is_known_by_its_first_turn_or_by_its_client_s_name_for_it():
    assert key("a") == key([{"type": "text", "text": "a"}], "b", "c") != key("b")
    assert key("a", session="s") == key("b", session="s") != key("a", session="t")


def test_a_picture_is_known_whatever_is_asked_about_it():
    def asking(question, middle):
        url = f"data:image/png;base64,{'A' * 9000}{middle * 100}{'A' * 9000}"
        return key([{"type": "text", "text": question}, {"type": "image_url", "image_url": {"url": url}}])

    assert asking("What?", "B") == asking("Why?", "B") != asking("What?", "C")
