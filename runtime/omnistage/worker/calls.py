"""`request.call`: the runs of other stages that one job starts."""

import asyncio
import secrets
from collections import Counter, deque
from collections.abc import AsyncIterable, AsyncIterator, Collection, Iterator, Mapping, Sequence
from time import time
from typing import TYPE_CHECKING, Any, TypeGuard

from msgspec import json

from omnistage.chunks import Chunk
from omnistage.engine import Request, Usage
from omnistage.engines.conversation import typed_turn
from omnistage.routing.affinity import Affinity
from omnistage.routing.call_run import CallRun
from omnistage.routing.failure import Failure, as_engine_error
from omnistage.routing.placement import Placement
from omnistage.spec.base import KINDS, REQUEST
from omnistage.spec.configs import WorkerConfig
from omnistage.spec.graph import Node
from omnistage.telemetry import tracing
from omnistage.transport.codec import is_to_upload, mask_of, to_chunk, to_record, uploaded
from omnistage.transport.log import SESSION_BYTES
from omnistage.transport.messages import ALL_KINDS, End, Record
from omnistage.worker.inbox import Owner, View
from omnistage.worker.threads import wait_from_thread

if TYPE_CHECKING:
    from omnistage.worker.service import Service

_FAILOVER_POLL_SECONDS = 0.005


def callees_of(config: WorkerConfig) -> list[Node]:
    """A conductor calls its members with tensors, which are their `request`, and reads their data."""
    return config.callees or [
        Node(
            name=member.name,
            role="custom",
            inputs=[REQUEST],
            outputs=[],
            accepts=["tensors"],
            produces=["data", "tensors"],
            routing=member.routing or ("prefix" if member is config.members[0] else None),
        )
        for member in config.members
    ]


def usage_key(caller: str) -> str:
    """In `End.usage`, for the sum of a stage's calls."""
    return f"{caller}/calls"


class Calls:
    def __init__(self, service: "Service", owner: Owner, hints: Mapping[str, Any]) -> None:
        """Of the `hints`, `stage_params` are the client's, for the stages that can be called from here."""
        self.service, self.owner, self.loop = service, owner, asyncio.get_running_loop()
        self.usage = (0, 0, 0)
        self.live: set[Call] = set()
        self._stage_params: Mapping[str, Any] = hints.get("stage_params", {})
        self._affinity = Affinity(*hints["affinity"]) if hints.get("affinity") else None
        self._passed_on = {name: hints[name] for name in ("session", "listener") if name in hints}
        self.kept_bytes = SESSION_BYTES if "session" in hints else None
        self._counts: Counter[str] = Counter()
        self.work: dict[str, float] = {}
        self.closed = False
        self.is_heard = False
        """The caller has begun to speak, so its further calls go before those of newcomers."""

    def __call__(
        self,
        request: Request,
        stage: str,
        inputs: Sequence[Any],
        params: Mapping[str, Any],
        messages: Sequence[Mapping[str, Any]],
        wanted: Collection[str] | None,
    ) -> "Call":
        node = next(
            (each for each in self.service.callees.values() if stage in (each.members or [each.name])), None
        )
        if node is None or stage not in (self.service.stage.calls or [stage]):
            raise ValueError(f"stage {self.service.stage.name!r} does not list {stage!r} in its `calls`")
        if not all(isinstance(each, Chunk | AsyncIterable) for each in inputs):
            raise TypeError(
                "a call's input is a chunk, such as Text(...), an async iterable of chunks, or a call"
            )
        if wanted is not None and not (wanted and KINDS.issuperset(wanted)):
            raise ValueError(f"`wanted` is a list of some of {', '.join(sorted(KINDS))}, not {wanted!r}")
        kinds = None if wanted is None else mask_of(wanted)
        hints = {
            "streamed": True,
            "stage_params": self._stage_params,
            "affinity": self._affinity,
            **self._passed_on,
            **tracing.carrier(),
        }
        yields = mask_of(node.yields(stage)) if node.members else ALL_KINDS
        parts = []
        for part in (*(self.service.callees[name] for name in node.inputs if name != REQUEST), node):
            history = messages if part.reads_messages else ()
            parts.append((part, json.encode((history, self._params(part, params), request.metadata, hints))))
        if not (inputs := inputs or typed_turn(messages)):
            raise ValueError("a call needs an input, or `messages` whose last one from the user has text")

        def start() -> Call:
            if self.closed:
                raise asyncio.CancelledError
            assert self.service.router
            named = {self._next_name(node.name): (node, context) for node, context in parts}
            id_ = f"{request.id}/{secrets.token_hex(6)}"
            upstream = list(dict.fromkeys(each for each in inputs if self._can_hand_over(each)))
            given = [each for each in inputs if not any(each is call for call in upstream)]
            origins = sorted({origin for each in given for origin in self._origins_of(each, node)})
            try:
                seconds = request.deadline - time()
                run = CallRun(
                    self.service.router, id_, named, origins, seconds, yields, kinds, self._affinity
                )
            except Failure as failure:
                raise as_engine_error(failure) from None
            run.spec.priority = -self.is_heard
            return Call(self, run, upstream, given, is_shared=kinds is not None)

        async def start_on_the_loop() -> Call:
            return start()

        return start() if asyncio._get_running_loop() else wait_from_thread(self.loop, start_on_the_loop)

    def _params(self, node: Node, own: Mapping[str, Any]) -> dict[str, Any]:
        """The client's weigh more than the caller's."""
        params = {**own, **self._stage_params.get(node.name, {})}
        for member in node.members.keys() & self._stage_params.keys():
            given = params.get("stage_params", {})
            params["stage_params"] = given | {member: given.get(member, {}) | self._stage_params[member]}
        return params

    def _next_name(self, stage: str) -> str:
        self._counts[stage] += 1
        return stage if self._counts[stage] == 1 else f"{stage}#{self._counts[stage]}"

    def _can_hand_over(self, given: Any) -> TypeGuard["Call"]:
        return isinstance(given, Call) and given.calls is self and given.is_untouched

    def _origins_of(self, given: Any, callee: Node) -> list[str]:
        sources = given.sources if isinstance(given, View) else [REQUEST if isinstance(given, Chunk) else ""]
        return [self.origin_for(source, callee.name) for source in sources]

    def origin_for(self, source: str, callee: str) -> str:
        """A chunk of `request` is a whole part. Any other stream's text goes on from chunk to chunk."""
        return (
            REQUEST if REQUEST in (source, *self.service.callees[callee].inputs) else self.service.stage.name
        )

    def close(self) -> None:
        """Cancels those that still run."""
        self.closed = True
        for call in list(self.live):
            call.stop()

    def count(self, usage: Usage) -> None:
        prompt, completion, cached = self.usage
        self.usage = (
            prompt + usage.prompt_tokens,
            completion + usage.completion_tokens,
            cached + usage.cached_tokens,
        )


class Call:
    def __init__(
        self, calls: Calls, run: CallRun, upstream: list["Call"], given: Sequence[Any], is_shared: bool
    ) -> None:
        """`is_shared`: the caller reads it even if it is another call's input."""
        self.finish_reason: str | None = None
        self.usage: Usage | None = None
        self.calls, self._run, self._placement = calls, run, run.call
        self._records: deque[Record] = deque()
        self._error: Exception | None = None
        self._is_read = self._is_passed_on = False
        self._is_shared, self._is_used = is_shared, asyncio.Event()
        self._upstream = upstream
        for call in upstream:
            call._is_passed_on = True
            call._is_used.set()
        self._origins = run.origins
        calls.live.add(self)
        run.on_closed = lambda _: self._on_closed()
        # Not before the caller next waits, so that what it chains until then is offered as a chain.
        self._joining = calls.loop.create_task(self._join())
        self._feeding = calls.loop.create_task(self._feed(given))

    @property
    def is_untouched(self) -> bool:
        return not (self._is_read or self._is_passed_on)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Chunk:
        if self._is_passed_on and not self._is_shared:
            raise ValueError("a call is read once, and this one is another call's input; see `wanted`")
        if not self._is_read:
            self._is_read = True
            self._is_used.set()
            self._current.read_by_caller(self._placement)
        if not self._records:
            self.calls.owner.pause()
            try:
                await self._fetch()
            except Failure as failure:
                raise self._error or as_engine_error(failure) from None
            finally:
                self.calls.owner.go_on()
        if not self._records:
            self._note_end()
            raise asyncio.CancelledError if self.calls.closed else StopAsyncIteration
        if (device := self.calls.service.device) and is_to_upload(first := self._records[0]):
            record = await asyncio.to_thread(uploaded, first, device)
            if self._records and self._records[0] is first:
                self._records[0] = record
            return await anext(self)
        return to_chunk(self._records.popleft(), self._placement.step.node.name, self.calls.service.foreign)

    def __iter__(self) -> Iterator[Any]:
        async def following() -> Chunk | None:
            return await anext(self, None)

        while (chunk := wait_from_thread(self.calls.loop, following)) is not None:
            yield chunk

    def cancel(self) -> None:
        if asyncio._get_running_loop():
            self.stop()
        else:
            self.calls.loop.call_soon_threadsafe(self.stop)

    def stop(self) -> None:
        """One that is another's input takes that one with it, whose input would be incomplete."""
        run = self._current
        if run is not self._run:
            run.fail(self._cancelled())
            return
        run.close()
        run.answer.discard(self._run.output)
        self._records.clear()

    async def _fetch(self) -> None:
        run = None
        while run is not self._current and not self._records:  # another may take it over meanwhile
            run = self._current
            for _, records in await run.answer.read(self._run.output):
                self._records += records
        if run is not self._run and not (
            self._records or self.calls.closed or self._current.answer.end_of(self._run.output)
        ):
            raise self._cancelled()  # with the call that it was an input of

    async def _join(self) -> None:
        """Takes over the runs of the calls that are its inputs."""
        run = self._run
        if self._is_shared:  # its offer says which types are read, so it waits to know its readers
            await self._is_used.wait()
        for call in self._upstream:
            other = call._run
            await asyncio.wait([call._joining])
            while other.is_failing_over and not other.closed:  # noqa: ASYNC110 - rare, and one round trip
                await asyncio.sleep(_FAILOVER_POLL_SECONDS)
            if other.closed:
                self._error = call._error
                run.fail(other.failure or call._cancelled())
                return
            await run.absorb(other)
        if not self._is_passed_on:
            run.begin()

    async def _feed(self, inputs: Sequence[Any]) -> None:
        try:
            for each in inputs:
                if isinstance(each, Chunk):
                    await self._give(each, REQUEST)
                    continue
                async for chunk in each:
                    source = chunk.source if isinstance(each, View) else ""
                    await self._give(chunk, self.calls.origin_for(source, self._placement.step.node.name))
            for origin in self._origins:
                self._current.end_input(self._placement, origin)
        except BaseException as error:  # the caller's own, which it gets where it reads
            if not self._current.closed:
                self._fail_with(
                    error if isinstance(error, Exception) else RuntimeError(f"its input ended with {error!r}")
                )

    async def _give(self, chunk: Chunk, origin: str) -> None:
        record, node = to_record(chunk, self.calls.service.foreign), self._placement.step.node
        if chunk.kind not in node.accepts:
            raise TypeError(f"stage {node.name!r} does not accept {chunk.kind}")
        while not self._current.has_room(self._placement, origin, self.calls.kept_bytes):
            self.calls.owner.pause()
            try:
                await self._current.progress_of(self._placement, origin)
            finally:
                self.calls.owner.go_on()
        self._current.give(self._placement, origin, record)

    @property
    def _current(self) -> CallRun:
        """Its own run, or that of the call which has taken it as an input."""
        run = self._placement.run
        assert isinstance(run, CallRun)
        return run

    def _cancelled(self) -> Failure:
        return Failure(500, "its call was cancelled", stage=self._placement.name, code="cancelled")

    def _fail_with(self, error: Exception) -> None:
        for call in self.calls.live:
            if call._placement.run is self._placement.run:
                call._error = error
        self._current.fail(Failure(500, "its input failed", stage=self._placement.step.node.name))

    def _note_end(self) -> None:
        if self.usage is None and (end := _end_of(self._placement)):
            stage = self._placement.step.node.name
            counts = [end.usage.get(key, (0, 0, 0)) for key in (stage, usage_key(stage))]
            self.finish_reason, self.usage = end.reason, Usage(*map(sum, zip(*counts, strict=True)))
            self.calls.count(self.usage)
            for part in filter(None, map(_end_of, self._run.parts)):
                for name, seconds in part.work.items():
                    self.calls.work[name] = self.calls.work.get(name, 0) + seconds

    def _on_closed(self) -> None:
        self.calls.live.discard(self)
        self._joining.cancel()
        self._feeding.cancel()
        self._note_end()
        for call in self._upstream:
            if call._placement.run is self._placement.run:
                call._on_closed()
            else:
                call.stop()


def _end_of(placement: Placement) -> End | None:
    """The stream's end can come before the worker's report of it."""
    reader = placement.history.reader
    return placement.end or (reader.end if reader else None)
