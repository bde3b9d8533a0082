"""A stage of a vLLM-Omni model. It relays orders, outputs and payloads, and knows no model."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, cast

from omnistage.chunks import Chunk
from omnistage.engine import Request, RequestError, rpc
from omnistage.engines.context import EngineContext
from omnistage.engines.vllm_omni.life import OmniEngine
from omnistage.engines.vllm_omni.plugins import IPC_VARIABLE
from omnistage.engines.vllm_omni.request_ids import omni_request_id_in
from omnistage.engines.vllm_omni.stage.backlog import Backlog
from omnistage.engines.vllm_omni.stage.ipc import FORGET, LAST, WANT, IpcServer
from omnistage.engines.vllm_omni.stage.stage_engine import StageEngine
from omnistage.engines.vllm_omni.stage.stage_request import StageRequest
from omnistage.spec.stage import Stage

if TYPE_CHECKING:
    from omnistage.engines.vllm_omni.config.deploy import Deployment
    from omnistage.engines.vllm_omni.stage.restarts import Restarts
    from omnistage.engines.vllm_omni.stage.stage_engines import TokenEngine


class Member(OmniEngine):
    _engine: StageEngine
    _is_last = _is_asleep = False
    _first_model = ""
    _restarts: "Restarts | None" = None
    """Unless its engine takes new weights in place."""
    _pending: "Deployment | None" = None

    def __init__(self, stage: Stage, engine_context: EngineContext) -> None:
        super().__init__(stage, engine_context)
        self._stage = stage
        self._ipc = IpcServer(self.folder, engine_context.node)
        self._backlog = Backlog()
        self._stage_requests: dict[str, StageRequest] = {}
        self._relays: list[asyncio.Task[None]] = []

    async def setup(self) -> None:
        os.environ[IPC_VARIABLE] = self._ipc.address
        self._relays.append(asyncio.create_task(self._relay_payloads()))
        self._engine = await self.load([self._stage], self._start)
        self._relays.append(asyncio.create_task(self._relay_outputs()))
        await self._engine.set_up(self._first_model)
        self.max_concurrency = self._engine.capacity
        self.keeps_ahead = self.keeps_ahead and self._engine.chunked
        # With a next stage, its outputs and its payloads would come in an order of their own each time.
        self.deterministic = self._engine.deterministic and self._is_last

    async def generate(self, request: Request) -> AsyncIterator[Chunk]:
        omni_request_id = omni_request_id_in(request.id)
        if not omni_request_id or omni_request_id in self._stage_requests:
            raise RuntimeError("a stage of a vLLM-Omni model takes each request once, from its conductor")
        stage_request = StageRequest(request, self.source.stage, self._engine, self._ipc, self._backlog)
        self._stage_requests[omni_request_id] = stage_request
        try:
            async with aclosing(stage_request.chunks()) as chunks:
                async for chunk in chunks:
                    yield chunk
        finally:
            self._stage_requests.pop(omni_request_id).tell_connectors_to_forget()

    @rpc
    async def collective_rpc(self, method: Any, args: Any = (), kwargs: Any = None) -> list[dict[str, Any]]:
        """Call an allowed method on every rank. Each gives its `rank`, and a `result` or an `error`."""
        return await self._engine.call_ranks(method, args, {} if kwargs is None else kwargs)

    @rpc
    async def sleep(self, level: Any = 1) -> None:
        """Free the GPU's memory, and keep the weights in host memory."""
        if level == 2:
            raise RequestError("vLLM-Omni cannot wake from level 2: use level 1", param="level")
        await self._engine.weights.sleep(level)
        self._is_asleep = True

    @rpc
    async def wake(self) -> None:
        await self._engine.weights.wake()
        self._is_asleep = False
        if self._pending:
            await self._restart(self._pending)

    @rpc
    async def update_weights(self, path: Any) -> None:
        """Load this stage's part of a checkpoint of the whole model."""
        if not self._restarts:
            await cast("TokenEngine", self._engine).weights.update(path)
        elif self.executor:
            raise RequestError("on several nodes only Qwen3-Omni takes new weights: change its `model`")
        elif self._is_asleep:
            self._pending = await self._restarts.fetch(path)
        else:
            await self._restart(await self._restarts.fetch(path))

    async def check_health(self) -> None:
        await super().check_health()
        for relay in self._relays:
            if relay.done():
                raise RuntimeError(f"the engine of {self.source.stage!r} has died; its log says why")

    async def close(self) -> None:
        running = len(self._relays) > 1
        for relay in self._relays:
            relay.cancel()
        try:
            if running:
                await asyncio.to_thread(self._engine.client.shutdown)
        finally:
            self._ipc.close()
            await super().close()

    def _start(self, deployment: "Deployment") -> StageEngine:
        from omnistage.engines.vllm_omni.stage.restarts import Restarts, reloads_in_place
        from omnistage.engines.vllm_omni.stage.stage_engines import start_stage

        self._is_last = deployment.topology.names[-1] == self.source.stage
        stage_id = deployment.topology.names.index(self.source.stage)
        self.keeps_ahead = stage_id in deployment.topology.speakers
        self._first_model = deployment.model
        if not reloads_in_place(deployment):
            self._restarts = Restarts(deployment, lambda new: start_stage(new, stage_id))
        return start_stage(deployment, stage_id, self.executor)

    async def _restart(self, new: "Deployment") -> None:
        assert self._restarts
        (relay := self._relays.pop()).cancel()
        try:
            self._engine, refusal = await self._restarts.restart(self._engine, new)
            await self._engine.set_up(self._first_model)
            relay = asyncio.create_task(self._relay_outputs())
        finally:
            self._relays.append(relay)  # which, if it is the cancelled one, fails the health check
        if refusal:
            raise refusal
        self._pending = None

    async def _relay_payloads(self) -> None:
        while True:
            connector, verb, key, payload = await self._ipc.receive()
            if stage_request := self._stage_requests.get(omni_request_id_in(key)):
                if verb == WANT:
                    stage_request.on_want(key, connector)
                else:
                    stage_request.on_put(key, payload[0], verb == LAST)
            elif verb == WANT:
                self._ipc.send(connector, FORGET, key)

    async def _relay_outputs(self) -> None:
        while True:
            for output in await self._engine.outputs():
                if stage_request := self._stage_requests.get(omni_request_id_in(output.request)):
                    stage_request.on_output(output)
