"""Tests a stage with no server. It runs in a real worker, whose links are calls within this process."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any

from msgspec import json

from omnistage.chunks import Chunk, Text
from omnistage.engine import Engine
from omnistage.engines.conversation import typed_turn
from omnistage.engines.torch_arrays import TorchArrays
from omnistage.routing.call_run import CallRun
from omnistage.routing.failure import Failure, as_engine_error
from omnistage.routing.router import Bounds, Router
from omnistage.spec.base import KINDS, REQUEST
from omnistage.spec.graph import Node
from omnistage.spec.stage import Stage
from omnistage.transport.codec import to_chunk, to_record
from omnistage.transport.link import Link
from omnistage.transport.messages import ALL_KINDS, Buffer
from omnistage.worker.rpc import invoke
from omnistage.worker.service import Service

__all__ = ["run"]
_TESTED = "under-test"


async def run(
    engine: Engine,
    *chunks: Chunk,
    params: Mapping[str, Any] | None = None,
    messages: Sequence[Mapping[str, Any]] | None = None,
    calls: Mapping[str, Engine] | None = None,
) -> list[Any]:
    """The chunks that the engine yields for one request. What it raises is raised here.

    A chunk comes from the client, or from the stage that its `source` names. `calls` has the engines that it
    may call, by their stages' names. Each engine is set up before, and closed afterwards.
    """
    given = list(chunks) or typed_turn(messages or ())
    if not given:
        raise ValueError("a stage that gets nothing does not run: give it a chunk, or a user's message")
    if messages is None:
        typed = [each.text for each in given if isinstance(each, Text) and each.source in ("", REQUEST)]
        messages = [{"role": "user", "content": "\n".join(typed)}]
    context = json.encode((messages, params or {}, {}))
    async with AsyncExitStack() as stack:
        engines = {**(calls or {}), _TESTED: engine}
        for each in {id(each): each for each in engines.values()}.values():
            stack.push_async_callback(invoke, each.close)
            await invoke(each.setup)
        stages = _Stages(engines)
        stack.push_async_callback(stages.close)
        try:
            return await _answer(stages.router_to([_TESTED]), given, context)
        except Failure as failure:
            raise (stages.faults[0] if stages.faults else as_engine_error(failure)) from None


async def _answer(router: Router, chunks: Sequence[Chunk], context: bytes) -> list[Any]:
    arrays, origins = TorchArrays(), sorted({chunk.source or REQUEST for chunk in chunks})
    parts = {_TESTED: (_node(_TESTED), context)}
    call = CallRun(router, "test", parts, origins, router.bounds.request_seconds, ALL_KINDS, None, None)
    for chunk in chunks:
        call.give(call.call, chunk.source or REQUEST, to_record(chunk, arrays))
    for origin in origins:
        call.end_input(call.call, origin)
    call.read_by_caller(call.call)
    call.begin()
    answer = []
    while batches := await call.answer.read():
        answer += [to_chunk(record, "", arrays) for _, records in batches for record in records]
    return answer


def _node(name: str) -> Node:
    kinds = sorted(KINDS)
    return Node(name=name, role="custom", inputs=[], outputs=[], accepts=kinds, produces=kinds)


class _Stages:
    """A worker for each engine, which may call all the others."""

    def __init__(self, engines: Mapping[str, Engine]) -> None:
        self.faults: list[BaseException] = []
        self._routers: list[Router] = []
        self._services: dict[str, Service] = {}
        for name, engine in engines.items():
            others = [other for other in engines if other not in (name, _TESTED)]
            stage = Stage.model_validate({"name": name, "calls": others, "python": {"class": "any:Engine"}})
            self._services[name] = Service(
                stage, engine, self._dial, foreign=TorchArrays(), callees=map(_node, others)
            )
        for service in self._services.values():
            service.router = self.router_to(service.stage.calls)
        self._services[_TESTED].on_fault = self.faults.append

    def router_to(self, names: Sequence[str]) -> Router:
        self._routers.append(router := Router(names, self._dial, Bounds(), is_gateway=False))
        router.set_endpoints({name: [name] for name in names})
        return router

    async def close(self) -> None:
        for router in self._routers:
            router.close()
        await asyncio.gather(*(service.drain() for service in self._services.values()))

    def _dial(self, name: str, link: Link) -> None:
        far = self._services[name].new_link()
        link.name = name
        for near, other in ((link, far), (far, link)):
            near.connect(_Wire(other))
            near.open()


class _Wire:
    def __init__(self, far: Link) -> None:
        self._far, self._soon = far, asyncio.get_running_loop().call_soon

    def transmit(self, frame: bytes) -> None:
        self._soon(self._far.receive, frame)

    def transmit_bulk(self, frame: bytes, buffers: Sequence[Buffer]) -> None:
        self._soon(self._far.receive, frame, [bytearray(buffer) for buffer in buffers])

    def hang_up(self, reason: str) -> None:
        self._soon(self._far.close, reason)
