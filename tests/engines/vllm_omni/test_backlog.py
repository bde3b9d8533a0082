"""A real member whose readers fall behind, around a stand-in for its engine."""

import asyncio
from unittest import mock

import pytest
import zmq
import zmq.asyncio

from omnistage.engine import Request, StageError
from omnistage.engines.context import EngineContext
from omnistage.engines.vllm_omni import messages
from omnistage.engines.vllm_omni.plugins import IPC_VARIABLE
from omnistage.engines.vllm_omni.request_ids import new_omni_request_id, omni_request_id_of_session
from omnistage.engines.vllm_omni.stage import backlog, ipc
from omnistage.engines.vllm_omni.stage.member import Member
from omnistage.engines.vllm_omni.stage.stage_engine import Output
from omnistage.spec.stage import Stage

MIB = 1 << 20


class Puppet:
    chunked, capacity, deterministic = True, 8, False
    set_up = mock.AsyncMock()

    def __init__(self):
        self.client, self.running, self.batches = mock.Mock(), set(), asyncio.Queue()

    def prepare(self, frames):
        self.running.add(name := bytes(frames[0]).decode())
        return name, asyncio.sleep(0)

    async def abort(self, names):
        self.running -= set(names)

    async def outputs(self):
        return await self.batches.get()


class Paused:
    """A request whose stream is full after its first chunk, so that the worker asks for no more."""

    def __init__(self, member):
        self.member, self.id = member, new_omni_request_id()

    async def start(self, wanted):
        async def orders():
            yield messages.order("add", [self.id.encode()])
            await asyncio.Event().wait()

        inputs = {"request": orders()}
        request = Request(id=self.id, input=None, inputs=inputs, wanted=wanted, clock=mock.Mock())
        self.chunks = self.member.generate(request)
        first = asyncio.create_task(anext(self.chunks))
        await until(lambda: self.is_computed)
        await self.give(0)
        await first

    @property
    def is_computed(self):
        return self.id in self.member._engine.running

    async def give(self, *sizes, finished=False):
        batches = self.member._engine.batches
        batches.put_nowait([Output(self.id, [bytes(size * MIB)], finished) for size in sizes])
        await until(batches.empty)

    async def rest(self):
        await self.give(0, finished=True)
        return [len(chunk.json[0]) // MIB async for chunk in self.chunks][:-1]


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.001)


@pytest.fixture
async def member(monkeypatch):
    monkeypatch.setenv(IPC_VARIABLE, "")
    monkeypatch.setattr(backlog, "MAX_UNSENT_BYTES", 8 * MIB)
    stage = Stage.model_validate({"name": "talker", "vllmOmni": {"model": "any", "stage": "talker"}})
    member = Member(stage, EngineContext())
    member.load = mock.AsyncMock(return_value=Puppet())
    await member.setup()
    yield member
    await member.close()
    assert (member._backlog.size, member._backlog._shares) == (0, {})


async def paused(member, wanted=("data",)):
    await (request := Paused(member)).start(wanted)
    return request


async def test_the_request_that_holds_most_fails_and_not_the_one_that_passes_the_bound(member):
    small, large, last = [await paused(member) for _ in range(3)]
    await small.give(2)
    await large.give(3, 2)
    await last.give(2, 1)
    await until(lambda: not large.is_computed)
    await large.give(3)  # which was on its way
    assert member._backlog.size == 5 * MIB
    with pytest.raises(
        StageError, match=r"8 MiB .* waiting to be read, .* held the most \(5 MiB\)"
    ) as failed:
        await anext(large.chunks)
    assert (failed.value.status, failed.value.code) == (504, "stalled")
    assert (await small.rest(), await last.rest()) == ([2], [2, 1])


async def test_payloads_for_the_next_stage_count_too(member):
    bystander, hoarder = await paused(member), await paused(member, ("data", "tensors"))
    await bystander.give(1)
    with zmq.asyncio.Context.instance().socket(zmq.DEALER) as connector:
        connector.connect(member._ipc.address)
        for number in range(3):
            await connector.send_multipart([ipc.PUT, f"{hoarder.id}_0_{number}".encode(), bytes(4 * MIB)])
        await until(lambda: not hoarder.is_computed)
    with pytest.raises(StageError, match="held the most"):
        await anext(hoarder.chunks)
    assert await bystander.rest() == [1]


async def test_what_is_read_or_abandoned_makes_room_and_one_chunk_may_be_larger_than_the_bound(member):
    abandoned, read = await paused(member), await paused(member)
    await abandoned.give(7)
    await abandoned.chunks.aclose()
    for size in (7, 7, 9):
        await read.give(size)
        assert len((await anext(read.chunks)).json[0]) == size * MIB
    assert (abandoned.is_computed, await read.rest()) == (False, [])


async def test_a_connector_forgets_what_it_was_promised_once_the_request_has_ended(member):
    request = await paused(member)
    key = f"{request.id}_0_0".encode()
    with zmq.asyncio.Context.instance().socket(zmq.DEALER) as connector:
        connector.connect(member._ipc.address)
        await connector.send_multipart([ipc.WANT, key])
        assert await connector.recv_multipart() == [ipc.LATER, key]
        await request.chunks.aclose()
        await connector.send_multipart([ipc.WANT, key])
        assert [await connector.recv_multipart() for _ in range(2)] == [[ipc.FORGET, key]] * 2


async def test_a_session_keeps_its_slot_and_is_no_load_between_its_requests(member):
    id_, orders, clock = omni_request_id_of_session(f"duplex-{'0' * 32}"), asyncio.Queue(), mock.Mock()

    async def ordered():
        while True:
            yield messages.order(*await orders.get())

    chunks = member.generate(
        Request(id=id_, input=None, inputs={"request": ordered()}, wanted=(), clock=clock)
    )
    orders.put_nowait(("hold", [b"1"]))
    assert (await anext(chunks)).json == []
    for turn in (f"{id_}.e.0.r.stage0", f"{id_}.e.1.r.stage0"):
        for output in (Output(turn, [b"segment"], False, paused=True), Output(turn, [b"end"], True)):
            orders.put_nowait(("add", [turn.encode()]))
            await until(lambda: clock.compute_in_background.call_args == mock.call(True))
            member._engine.batches.put_nowait([output])
            assert (await anext(chunks)).json == output.frames
            assert clock.compute_in_background.call_args == mock.call(False)
    await chunks.aclose()
