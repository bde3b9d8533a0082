"""One request at one member: the conductor's orders and the last stage's payloads in, and its own out."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from typing import Any

import numpy as np

from omnistage.chunks import Chunk, Tensors
from omnistage.engine import Request, StageError
from omnistage.engines.vllm_omni import messages
from omnistage.engines.vllm_omni.stage.backlog import Backlog
from omnistage.engines.vllm_omni.stage.ipc import FORGET, HERE, LATER, IpcServer
from omnistage.engines.vllm_omni.stage.stage_engine import Output, StageEngine
from omnistage.spec.base import REQUEST


class StageRequest:
    def __init__(
        self, request: Request, stage: str, engine: StageEngine, ipc: IpcServer, backlog: Backlog
    ) -> None:
        self._request, self._stage, self._engine = request, stage, engine
        self._ipc, self._backlog = ipc, backlog
        self._unfinished: set[str] = set()
        """The engine's requests. There are several where guidance needs companions."""
        self._owed: set[str] = set()
        """Those whose last payload has not come. An engine sends it some time after its last output."""
        self._arrived: dict[str, memoryview] = {}
        self._missing: dict[str, bytes] = {}
        """The connector that waits for each key."""
        self._latest: dict[bytes, str] = {}
        """What each connector was last handed, and may never look at."""
        self._hungry = asyncio.Event()
        self._outbox: asyncio.Queue[tuple[Chunk, int] | BaseException | None] = asyncio.Queue()
        self._readers: list[asyncio.Task[None]] = []
        self._stopping: asyncio.Task[None] | None = None

    async def chunks(self) -> AsyncGenerator[Chunk, None]:
        self._readers = [self._start(self._follow_orders()), self._start(self._fetch_payloads())]
        try:
            while (item := await self._outbox.get()) is not None:
                if isinstance(item, BaseException):
                    raise item
                self._backlog.count(self, -item[1])
                yield item[0]
        finally:
            await self._stop()

    def on_output(self, output: Output) -> None:
        self._send(messages.output(output.frames), sum(map(len, output.frames)))
        if output.finished:
            self._unfinished.discard(output.request)
            self._end_if_done()

    def on_put(self, key: str, payload: memoryview, last: bool) -> None:
        if Tensors.kind in self._request.wanted:
            self._send(Tensors({key: np.frombuffer(payload, np.uint8)}), len(payload))
        name, _, number = key.rsplit("_", 2) if key.count("_") > 1 else (key, "", "")
        if name in self._owed and (last or (number == "0" and not self._engine.chunked)):
            self._owed.remove(name)
            self._end_if_done()

    def on_want(self, key: str, connector: bytes) -> None:
        self._hungry.set()
        self._missing[key] = connector
        if not self._hand_over(key):
            self._ipc.send(connector, LATER, key)

    def tell_connectors_to_forget(self) -> None:
        for connector, key in [*self._latest.items(), *((who, key) for key, who in self._missing.items())]:
            self._ipc.send(connector, FORGET, key)

    def evict(self, reason: str) -> None:
        """Its memory and its engine's work go now. The worker reads the error once it has room."""
        self._stop()
        self._outbox.put_nowait(StageError(reason, stage=self._stage, status=504, code="stalled"))

    def _stop(self) -> asyncio.Task[None]:
        if self._stopping is None:
            for reader in self._readers:
                reader.cancel()
            while not self._outbox.empty():
                self._outbox.get_nowait()
            self._backlog.release(self)
            abandoned, self._unfinished = list(self._unfinished), set()
            self._account()
            self._stopping = asyncio.create_task(self._engine.abort(abandoned))
        return self._stopping

    async def _follow_orders(self) -> None:
        async for chunk in self._request.inputs[REQUEST]:
            verb, frames = messages.read_order(chunk)
            if verb == "add":
                name, adding = self._engine.prepare(frames)
                self._unfinished.add(name)
                if Tensors.kind in self._request.wanted:
                    self._owed.add(name)
                self._account()
                await adding
            elif (name := bytes(frames[0]).decode()) in self._unfinished:
                self._unfinished.remove(name)
                await self._engine.abort([name])
                self._end_if_done()
        self._owed.clear()  # the next stage has ended. A thinker may still have text to write.
        self._end_if_done()

    async def _fetch_payloads(self) -> None:
        for source in self._request.inputs.keys() - {REQUEST}:
            async for chunk in self._request.inputs[source]:
                for key, array in chunk.tensors.items():
                    self._arrived[key] = array.data
                    self._hand_over(key)
                # One ahead of the engine, and the stream's credit holds back the rest.
                while self._arrived and not self._missing:
                    self._hungry.clear()
                    await self._hungry.wait()

    def _hand_over(self, key: str) -> bool:
        if matched := key in self._arrived and key in self._missing:
            self._latest[connector := self._missing.pop(key)] = key
            self._ipc.send(connector, HERE, key, self._arrived.pop(key))
        self._account()
        return matched

    def _send(self, chunk: Chunk, size: int) -> None:
        self._backlog.make_room()
        if not self._stopping:
            self._backlog.count(self, size)
            self._outbox.put_nowait((chunk, size))

    def _end_if_done(self) -> None:
        self._account()
        if not self._unfinished and not self._owed:
            self._outbox.put_nowait(None)

    def _account(self) -> None:
        """The worker sees a request that always waits for input, so we say when it is being computed."""
        assert self._request.clock
        self._request.clock.compute_in_background(bool(self._unfinished) and not self._missing)

    def _start(self, reader: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def on_done(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._outbox.put_nowait(error)

        task = asyncio.create_task(reader)
        task.add_done_callback(on_done)
        return task
