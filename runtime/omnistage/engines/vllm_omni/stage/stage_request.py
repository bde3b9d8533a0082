"""One request or session at one member: orders and the last stage's payloads in, and its own out."""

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
        self._paused: set[str] = set()
        self._aborted: set[str] = set()
        self._is_held = False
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
        (self._paused.add if output.paused else self._paused.discard)(output.request)
        if output.finished:
            self._finish(output.request)
        else:
            self._account()

    def on_put(self, key: str, payload: memoryview, last: bool) -> None:
        if Tensors.kind in self._request.wanted:
            self._send(Tensors({key: np.frombuffer(payload, np.uint8)}), len(payload))
        if (name := _request_in(key)) in self._owed and (
            last or (key.endswith("_0") and not self._engine.chunked)
        ):
            self._owed.remove(name)
            self._end_if_done()

    def on_want(self, key: str, connector: bytes) -> None:
        if _request_in(key) in self._aborted:
            self._ipc.send(connector, FORGET, key)
            return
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
                self._paused.discard(name)
                self._aborted.discard(name)
                if Tensors.kind in self._request.wanted:
                    self._owed.add(name)
                self._account()
                await adding
            elif verb == "hold":
                self._is_held = True
                self._send(messages.output([]), 0)
            elif verb == "spoke":
                assert self._request.clock
                self._request.clock.note_speech(float(bytes(frames[0])))
            else:
                name = bytes(frames[0]).decode()
                if self._is_held:
                    self._aborted.add(name)
                if name in self._unfinished:
                    await self._engine.abort([name])
                    self._finish(name)
                elif self._is_held:
                    self._finish(name)
        self._is_held = False
        self._owed.clear()  # the next stage has ended. A thinker may still have text to write.
        self._end_if_done()

    async def _fetch_payloads(self) -> None:
        for source in self._request.inputs.keys() - {REQUEST}:
            async for chunk in self._request.inputs[source]:
                for key, array in chunk.tensors.items():
                    if _request_in(key) not in self._aborted:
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

    def _finish(self, name: str) -> None:
        """A session goes on, and must not keep what this request has left."""
        self._unfinished.discard(name)
        self._paused.discard(name)
        if self._is_held:
            self._owed.discard(name)
            self._arrived = {key: each for key, each in self._arrived.items() if _request_in(key) != name}
            for key in [key for key in self._missing if _request_in(key) == name]:
                self._ipc.send(self._missing.pop(key), FORGET, key)
            self._hungry.set()
        self._end_if_done()

    def _end_if_done(self) -> None:
        self._account()
        if not (self._unfinished or self._owed or self._is_held):
            self._outbox.put_nowait(None)

    def _account(self) -> None:
        """The worker sees a request that always waits for input, so we say when it is being computed."""
        assert self._request.clock
        self._request.clock.compute_in_background(bool(self._unfinished - self._paused) and not self._missing)

    def _start(self, reader: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def on_done(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._outbox.put_nowait(error)

        task = asyncio.create_task(reader)
        task.add_done_callback(on_done)
        return task


def _request_in(key: str) -> str:
    """A payload's key is its request's id, its stage's and its own number."""
    return key.rsplit("_", 2)[0] if key.count("_") > 1 else key
