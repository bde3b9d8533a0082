"""`idleAction: sleep`, between real routers and real services on simulated wires."""

import asyncio
import random
from contextlib import asynccontextmanager

import pytest

from omnistage import Engine, Text, rpc
from omnistage.spec.configs import WorkerConfig
from omnistage.spec.faults import InvalidPipeline
from tests.gateway.admin.test_changes import errors
from tests.operator.clusters import document, find, rendered
from tests.simulation import World, pipeline_of, texts

SLEEPY = {"minReplicas": 0, "maxReplicas": 2, "idleSeconds": 30, "idleAction": "sleep"}
IDLE_SECONDS = 0.002


class Sleeper(Engine):
    def __init__(self):
        self.state, self.running, self.calls, self.faults = "awake", 0, [], set()
        self.gate = asyncio.Event()
        self.gate.set()

    async def generate(self, request):
        self.running += 1
        try:
            await self.gate.wait()
            await asyncio.sleep(0)
            yield Text(self.state)
        finally:
            self.running -= 1

    @rpc
    async def sleep(self, level=1):
        await self._turn(f"sleep {level}", "asleep")

    @rpc
    async def wake(self):
        await self._turn("wake", "awake")

    async def _turn(self, call, state):
        self.calls.append(call if self.state != "between" and not self.running else f"{call}, out of turn")
        if call in self.faults:
            raise MemoryError("out of memory")
        self.state = "between"
        for _ in range(10):
            await asyncio.sleep(0)
        self.state = state


@asynccontextmanager
async def sleepy(*stages, seed=0):
    pipeline = pipeline_of(*stages or [{"name": "think", "output": "text"}])
    world = World(pipeline, {stage.name: Sleeper for stage in pipeline.stages}, seed)
    tasks = [asyncio.create_task(each.idle_sleep.run(IDLE_SECONDS)) for each in world.workers.values()]
    try:
        yield world, *(each.engine for each in world.workers.values())
    finally:
        for task in tasks:
            task.cancel()


@pytest.mark.parametrize("seed", range(5))
async def test_a_request_finds_the_engine_awake_whenever_it_comes(seed):
    dice = random.Random(seed)
    async with sleepy(seed=seed) as (world, engine):
        for _ in range(20):
            wanted = dice.choice(["awake", "between", "asleep"])
            await world.until(lambda: engine.state in (wanted, "asleep"))  # noqa: B023
            world.start("hangs up").close()
            assert await world.finish(texts(world.start("hi"))) == [{"text": ["awake"]}]
        assert set(engine.calls) == {"sleep 1", "wake"}
        await world.assert_all_released()


async def test_all_stages_of_a_request_wake_at_once():
    stages = {"name": "a"}, {"name": "b", "inputs": ["a"], "output": "text"}
    async with sleepy(*stages) as (world, first, second):
        await world.until(lambda: first.state == second.state == "asleep")
        await world.settle()
        first.gate.clear()
        run = world.start("hi")
        await world.until(lambda: "wake" in second.calls)
        first.gate.set()
        assert await world.finish(texts(run)) == [{"text": ["awake"]}]


async def test_no_request_undoes_an_administrators_sleep():
    async with sleepy() as (world, engine):
        await world.until(lambda: engine.state == "asleep")
        assert await errors(world, "sleep", level=2) == [None]
        answer = asyncio.ensure_future(texts(world.start("hi")))
        await asyncio.sleep(5 * IDLE_SECONDS)
        await world.settle()
        assert (engine.calls[-1], answer.done()) == ("sleep 2", False)
        assert await errors(world, "wake") == [None]
        assert await world.finish(answer) == [{"text": ["awake"]}]


async def test_an_engine_that_cannot_sleep_serves_on(caplog):
    async with sleepy() as (world, engine):
        engine.faults.add("sleep 1")
        await world.until(lambda: engine.calls)
        assert await world.finish(texts(world.start("hi"))) == [{"text": ["awake"]}]
    assert "could not sleep" in caplog.text


async def test_an_engine_that_cannot_wake_ends_its_worker_and_the_next_takes_the_request():
    async with sleepy() as (world, engine):
        await world.until(lambda: engine.state == "asleep")
        engine.faults.add("wake")
        ((address, service),) = world.workers.items()
        answer = asyncio.ensure_future(texts(world.start("hi")))
        await world.until(service.broken.done)
        assert "could not wake (MemoryError: out of memory)" in str(service.broken.result())
        world.start_worker(world.kill(address))
        assert await world.finish(answer) == [{"text": ["awake"]}]


def test_the_field_is_enough_for_vllm_on_a_gpu_also_as_a_guest_and_the_last_pod_stays():
    model = {"vllm": {"model": "m"}}
    stages = (
        {"name": "a", "gpu": {}, "autoscaling": SLEEPY},
        {"name": "b", "colocateWith": "a", "inputs": ["a"]},
    )
    pipeline = pipeline_of(stages[0] | model, stages[1] | model | {"output": "text"})
    for stage in pipeline.stages:
        config = WorkerConfig.of(pipeline, stage)
        assert (config.sleep_after_seconds, config.stage.vllm.args["enable-sleep-mode"]) == (30, True)
    bounds = find(rendered(document("a", autoscaling=SLEEPY)), "Deployment", "a")["metadata"]["annotations"]
    assert '"least":1' in str(bounds)
    plain = pipeline_of({"name": "a", "output": "text", "gpu": {}, "autoscaling": {"maxReplicas": 2}} | model)
    assert "sleep" not in WorkerConfig.of(plain, plain.stages[0]).to_json()


def test_what_cannot_sleep_is_refused():
    with pytest.raises(InvalidPipeline, match="a `piper` stage cannot sleep"):
        pipeline_of({"name": "a", "piper": {"voice": "v"}, "output": "audio", "autoscaling": SLEEPY})
    with pytest.raises(InvalidPipeline, match="only a stage can sleep"):
        pipeline_of({"name": "a", "output": "text"}, gateway={"autoscaling": SLEEPY | {"minReplicas": 1}})
