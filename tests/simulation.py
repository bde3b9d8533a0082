"""Real gateways' routers and real workers' services, joined by wires that a seeded schedule drives."""

import asyncio
import itertools
import random
from collections import deque

from msgspec import json

from omnistage import Text
from omnistage.routing.plan import plan_chat
from omnistage.routing.router import Bounds, Router
from omnistage.routing.run import Run
from omnistage.routing.run_spec import RunSpec
from omnistage.spec.configs import WorkerConfig
from omnistage.spec.parse import parse_pipeline
from omnistage.transport.codec import TEXT, to_chunk, to_record
from omnistage.worker.calls import callees_of
from omnistage.worker.service import Service


def pipeline_of(*stages, **spec):
    """A stage with no engine is a `python` one."""
    engine = {"python": {"class": "any:Class"}}
    stages = [
        stage if {"vllm", "vllmOmni", "piper", "python", "openai"} & set(stage) else stage | engine
        for stage in stages
    ]
    metadata = {"name": "test"}
    document = {"apiVersion": "omnistage.io/v1alpha1", "kind": "OmniPipeline", "metadata": metadata}
    return parse_pipeline(document | {"spec": {"stages": stages, **spec}})


class Wire:
    """One direction of a link. Its two lanes keep their own order, and none with each other."""

    def __init__(self, world, owner, link, far_link):
        self.world, self.owner, self.link, self.far_link = world, owner, link, far_link
        self.control, self.bulk = deque(), deque()
        self.back = None
        self.is_cut = False
        world.lanes += [self.control, self.bulk]
        world.wires.append(self)
        link.connect(self)

    def transmit(self, frame):
        if not self.is_cut:
            self.control.append(lambda: self.far_link.receive(frame))

    def transmit_bulk(self, frame, buffers):
        if not self.is_cut:
            self.bulk.append(lambda: self.far_link.receive(frame, [bytearray(data) for data in buffers]))

    def hang_up(self, reason):
        self.cut()

    def cut(self):
        """Some of what is on its way is lost, and each end finds out in its own time."""
        for wire in (self, self.back):
            if not wire.is_cut:
                wire.is_cut = True
                for lane in (wire.control, wire.bulk):
                    for _ in range(self.world.random.randint(0, len(lane))):
                        lane.pop()
                wire.control.extend([lambda: None] * self.world.random.randint(0, 3))
                wire.control.append(lambda wire=wire: wire.far_link.close("the wire was cut"))


class World:
    def __init__(self, pipeline, engines, seed=0, *, gateways=1, bounds=None, limits=None):
        """`engines` has, for each stage, a function that makes its engine."""
        self.pipeline, self.engines, self.limits = pipeline, engines, limits
        self.graph = pipeline.graph
        self.random = random.Random(seed)
        self.lanes, self.wires = [], []
        self.workers, self.dead = {}, []
        self._numbers = itertools.count()
        self.bounds = bounds or Bounds()
        self.routers = [Router(self.graph.by_name, self.dial, self.bounds) for _ in range(gateways)]
        for stage in pipeline.stages:
            for _ in range(stage.replicas):
                self.start_worker(stage)

    def start_worker(self, stage):
        address = f"{stage.name}:{next(self._numbers)}"

        def dial(far, link):
            self._dial(address, far, link)

        callees = callees_of(WorkerConfig.of(self.pipeline, stage))
        router = Router([node.name for node in callees], dial, self.bounds, False) if callees else None
        engine = self.engines[stage.name]()
        self.workers[address] = Service(
            stage, engine, dial, limits=self.limits, router=router, callees=callees
        )
        self._announce()

    def kill(self, address):
        """Returns its stage."""
        self.dead.append(service := self.workers.pop(address))
        for wire in self.wires:
            if wire.owner == address:
                wire.cut()
                wire.link.close("killed")
        if service.router:
            service.router.close()
        return service.stage

    def freeze(self, address):
        """It answers nothing more, and nobody knows until it is killed."""
        for wire in self.wires:
            if wire.owner == address:
                wire.transmit = wire.transmit_bulk = lambda *_: None

    def start(self, text, outputs=("text",), streamed=True, gateway=0, **options):
        plan = plan_chat(self.graph, TEXT, outputs)
        contexts = {step.node.name: json.encode([[], {}, {}]) for step in plan}
        spec = RunSpec(
            f"r{next(self._numbers)}", plan, [to_record(Text(text))], contexts, streamed, **options
        )
        return Run(self.routers[gateway], spec)

    async def step(self):
        """Deliver one frame. False if none is on its way."""
        await asyncio.sleep(0)
        if lanes := [lane for lane in self.lanes if lane]:
            self.random.choice(lanes).popleft()()
        return bool(lanes)

    async def until(self, condition):
        quiet = 0
        while not condition():
            quiet = 0 if await self.step() else quiet + 1
            assert quiet < 3000, "nothing moves, and the condition does not hold"
            if quiet > 20:
                await asyncio.sleep(0.001)  # for timers

    async def settle(self):
        quiet = 0
        while quiet < 20:
            quiet = 0 if await self.step() else quiet + 1

    async def finish(self, *awaitables):
        results = asyncio.gather(*awaitables, return_exceptions=True)
        await self.until(results.done)
        return results.result()

    async def assert_all_released(self):
        services = [*self.workers.values(), *self.dead]
        await self.until(lambda: not any(service.jobs or service.busy for service in services))
        await self.settle()
        assert {(s.held_bytes, s.compute_load.computing.count) for s in services} == {(0, 0)}
        assert not any(wire.link.readers or wire.link._subscriptions for wire in self.wires)
        for router in self._all_routers():
            assert (router.runs, router.logs, router.held_bytes) == (set(), {}, 0)
            for pool in router.pools.values():
                assert (pool.demand, pool.waiting.count) == (0, 0)
                assert all(not replica.placements and not replica.busy for replica in pool.replicas.values())
            router.close()

    def _announce(self):
        endpoints = {}
        for address, service in self.workers.items():
            endpoints.setdefault(service.stage.name, []).append(address)
        for router in self._all_routers():
            router.set_endpoints(endpoints)

    def _all_routers(self):
        return [*self.routers, *(service.router for service in self.workers.values() if service.router)]

    def dial(self, address, link):
        """For a gateway."""
        self._dial(None, address, link)

    def _dial(self, owner, address, link):
        if address not in self.workers or (owner and owner not in self.workers):
            self.lanes.append(deque([lambda: link.close("refused")]))
            return
        far_link = self.workers[address].new_link()
        there, back = Wire(self, owner, link, far_link), Wire(self, address, far_link, link)
        there.back, back.back = back, there
        link.name = self.workers[address].stage.name
        link.open()
        far_link.open()


async def texts(run, into=None):
    """What a client gets, by output."""
    into = {} if into is None else into
    try:
        while batches := await run.answer.read():
            for output, records in batches:
                into.setdefault(output, []).extend(to_chunk(record, "").text for record in records)
    finally:
        run.close()
    return into
