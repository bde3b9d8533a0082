"""Real members and a conductor's real calls, around stand-ins for vLLM-Omni's orchestrator and engines."""

import asyncio

import pytest
import zmq
import zmq.asyncio

from omnistage import Data, Engine, Request, Text
from omnistage.engines.context import EngineContext
from omnistage.engines.vllm_omni import messages
from omnistage.engines.vllm_omni.orchestrator.member_calls import MemberCalls
from omnistage.engines.vllm_omni.request_ids import new_omni_request_id
from omnistage.engines.vllm_omni.stage import ipc
from omnistage.engines.vllm_omni.stage.member import Member
from omnistage.engines.vllm_omni.stage.stage_engine import Output
from tests.simulation import World, pipeline_of, texts

STAGES = ["first", "second"]


class Counting:
    """The first stage puts three payloads, when it is let to. The second gives each as an output."""

    chunked, capacity, deterministic = True, 2, False

    def __init__(self, place, address, gate):
        self.client, self.running = self, {}
        self._place, self._address, self._gate = place, address, gate
        self._outputs = asyncio.Queue()

    def prepare(self, frames):
        name = bytes(frames[0]).decode()
        self.running[name] = asyncio.create_task(self._run(name))
        return name, asyncio.sleep(0)

    async def set_up(self, first_model):
        pass

    async def abort(self, names):
        for name in names:
            self.running.pop(name).cancel()

    async def outputs(self):
        return [await self._outputs.get()]

    def shutdown(self):
        pass

    async def _run(self, name):
        with zmq.asyncio.Context.instance().socket(zmq.DEALER) as socket:
            socket.connect(self._address)
            for number in range(3):
                key, last = f"{name}_0_{number}".encode(), number == 2
                if self._place:
                    await socket.send_multipart([ipc.WANT, key])
                    while (reply := await socket.recv_multipart())[0] != ipc.HERE:
                        pass
                    self._outputs.put_nowait(Output(name, [reply[2]], last))
                    continue
                await self._gate.acquire()
                if last:  # as in vLLM-Omni, the last payload comes after the last output
                    self._outputs.put_nowait(Output(name, [b"done"], True))
                    await asyncio.sleep(0.01)
                await socket.send_multipart([ipc.LAST if last else ipc.PUT, key, key])
        del self.running[name]


class Conductor(Engine):
    """It orders both stages at once, and says each output of the second without the request's id."""

    def __init__(self, model):
        self._model = model

    async def generate(self, request):
        name, heard = new_omni_request_id(), asyncio.Queue()
        calls = MemberCalls(request, name, STAGES, lambda place, frames: place and heard.put_nowait(frames))

        async def answer():
            for place in range(len(STAGES)):
                calls.post(place, messages.order("add", [name.encode()]))
            for _ in range(3):
                yield Text((await heard.get())[0].decode().removeprefix(name))
            await self._model.finished.wait()

        async for chunk in calls.serve(answer()):
            yield chunk


class Model(World):
    def __init__(self):
        source = {"model": "any"}
        pipeline = pipeline_of(
            {"name": "first", "replicas": 0, "vllmOmni": source | {"stage": "first"}},
            {"name": "second", "replicas": 0, "vllmOmni": source | {"stage": "second"}}
            | {"inputs": ["first"], "output": "text"},
            {"name": "conductor", "replicas": 1, "vllmOmni": source | {"stage": "conductor"}},
        )
        self.gate, self.finished = asyncio.Semaphore(0), asyncio.Event()
        self.members = []
        self.finished.set()
        super().__init__(pipeline, {"conductor": lambda: Conductor(self)})
        self.router = self.workers["conductor:0"].router

    async def add(self, name):
        stage = self.pipeline.stages[place := STAGES.index(name)]
        self.members.append(member := Member(stage, EngineContext()))
        engine = Counting(place, member._ipc.address, self.gate)
        member.load = lambda *_: asyncio.sleep(0, engine)
        await member.setup()
        self.engines[name] = lambda: member
        self.start_worker(stage)
        await self.settle()

    def ask(self):
        heard = {"text": []}
        return asyncio.create_task(texts(self.start("x"), heard)), heard["text"]

    def let(self, count):
        for _ in range(count):
            self.gate.release()

    def computing(self, stage):
        return sum(w.compute_load.computing.count for w in self.workers.values() if w.stage.name == stage)

    def has_produced(self):
        return any(run.placements["conductor"].produced for run in self.routers[0].runs)

    def placement(self, stage):
        (run,) = self.router.runs
        return run.placements[stage]

    async def assert_all_released(self):
        await super().assert_all_released()
        for member in self.members:
            assert (member._stage_requests, member._engine.running) == ({}, {})


@pytest.fixture
async def model(monkeypatch):
    monkeypatch.setenv("OMNISTAGE_OMNI_HATCH", "")
    world = Model()
    for name in ("first", "second", "second"):
        await world.add(name)
    yield world
    for member in world.members:
        await member.close()


ANSWER = {"text": ["_0_0", "_0_1", "_0_2"]}


async def test_two_requests_use_both_replicas_and_each_gets_its_own_payloads(model):
    clients = [model.ask()[0] for _ in range(2)]
    await model.until(lambda: all(member._engine.running for member in model.members))
    model.let(6)
    assert await model.finish(*clients) == [ANSWER] * 2
    await model.assert_all_released()


async def test_a_member_gets_its_orders_as_released_members_expect(model):
    client, _ = model.ask()
    await model.until(lambda: model.members[1]._stage_requests or model.members[2]._stage_requests)
    requests = [job.request for worker in list(model.workers.values())[1:] for job in worker.jobs.values()]
    assert [(list(each.inputs), set(each.wanted)) for each in requests] == [
        (["request"], {"data", "tensors"}),
        (["request", "first"], {"data"}),
    ]
    client.cancel()
    await model.assert_all_released()


async def test_a_stage_that_starves_is_not_computing_and_an_abort_frees_everything(model):
    client, heard = model.ask()
    model.let(1)
    await model.until(lambda: heard and list(map(model.computing, ["conductor", *STAGES])) == [0, 1, 0])
    assert sum(worker.busy for worker in model.workers.values()) == 3
    client.cancel()
    await model.assert_all_released()


@pytest.mark.parametrize("stage", STAGES)
async def test_a_replica_that_is_lost_before_it_gave_anything_costs_nothing(model, stage):
    client, _ = model.ask()
    await model.until(lambda: sum(len(member._engine.running) for member in model.members) == 2)
    model.kill(model.placement(stage).replica.address)
    await model.add(stage)
    model.let(3)
    assert await model.finish(client) == [ANSWER]
    await model.assert_all_released()


@pytest.mark.parametrize("stage", STAGES)
async def test_a_replica_that_is_lost_in_mid_answer_fails_it_by_name(model, stage):
    client, heard = model.ask()
    model.let(1)
    await model.until(lambda: heard)
    model.kill(model.placement(stage).replica.address)
    (failure,) = await model.finish(client)
    assert (failure.status, failure.code) == (502, "stage_lost")
    assert f"stage {stage!r}: its replica was lost" in str(failure)
    await model.until(lambda: not any(member._engine.running for member in model.members))
    await model.add(stage)
    model.let(3)
    assert await model.finish(model.ask()[0]) == [ANSWER]
    await model.assert_all_released()


async def test_a_lost_decoder_is_replayed_from_the_log_of_the_stage_before(model):
    for member in model.members[1:]:
        member.deterministic = True
    client, heard = model.ask()
    model.let(1)
    await model.until(lambda: heard)
    model.kill(model.placement("second").replica.address)
    model.let(2)  # too few for the first stage to run again
    assert await model.finish(client) == [ANSWER]
    await model.assert_all_released()


async def whole_answer_under_way(model):
    client = asyncio.create_task(texts(model.start("x", streamed=False)))
    model.let(1)
    await model.until(model.has_produced)
    return client


@pytest.mark.parametrize("stage", STAGES)
async def test_a_loss_in_mid_answer_is_unseen_by_a_client_that_has_nothing_yet(model, stage):
    client = await whole_answer_under_way(model)
    lost = model.kill(model.placement(stage).replica.address)
    await model.add(lost.name)
    model.let(9)
    assert await model.finish(client) == [ANSWER]
    await model.assert_all_released()


async def test_a_request_that_loses_a_member_twice_fails_by_its_name(model):
    client = await whole_answer_under_way(model)
    model.kill(model.placement("second").replica.address)
    await model.until(lambda: not model.has_produced())
    await model.settle()
    model.let(2)
    await model.until(model.has_produced)
    model.kill(model.placement("second").replica.address)
    (failure,) = await model.finish(client)
    assert (failure.status, failure.code) == (502, "stage_lost")
    assert "stage 'second': its replica was lost" in str(failure)


async def test_a_producer_that_has_been_read_to_its_end_can_go(model):
    model.finished.clear()
    client, heard = model.ask()
    model.let(3)
    await model.until(lambda: len(heard) == 3)
    model.kill("first:1")
    await model.settle()
    model.finished.set()
    assert await model.finish(client) == [ANSWER]
    await model.assert_all_released()


async def test_a_stage_writes_on_after_the_next_has_ended(model):
    client, _ = model.ask()
    await model.until(lambda: sum(len(member._engine.running) for member in model.members) == 2)
    (name,), (second,) = model.members[0]._engine.running, [m for m in model.members[1:] if m._engine.running]
    placements = [model.placement(stage) for stage in STAGES]
    second._engine._outputs.put_nowait(Output(name, [b"early"], True))
    await second._engine.abort([name])
    await model.until(lambda: placements[1].end)
    await model.settle()
    assert name in model.members[0]._engine.running
    model.let(3)
    await model.until(lambda: not model.members[0]._engine.running)
    client.cancel()
    await model.assert_all_released()


async def test_a_stages_compute_time_is_its_engines(model):
    client, _ = model.ask()
    await model.until(lambda: model.members[0]._engine.running)
    first = model.placement("first")
    await asyncio.sleep(0.1)
    model.let(3)
    await model.finish(client)
    assert sum(stop - start for start, stop in first.end.computing) >= 0.1


async def test_a_slow_client_holds_back_the_members_and_not_the_orchestrators_queues():
    given, delivered = 0, asyncio.Queue()

    class Outputs:
        async def __aiter__(self):
            nonlocal given
            while True:
                given += 1
                yield Data([""])
                await asyncio.sleep(0)

        def cancel(self):
            pass

    async def answer():
        while True:
            yield Text(str(await delivered.get()))

    request = Request(id="r", input=(), caller=lambda *_: Outputs())
    served = MemberCalls(request, "id", ["only"], lambda *output: delivered.put_nowait(output)).serve(
        answer()
    )
    await anext(served)
    for _ in range(1000):
        await asyncio.sleep(0)
    assert given < 100
    for _ in range(200):
        await anext(served)
    await served.aclose()
