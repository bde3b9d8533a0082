"""A loaded engine, offered to gateways: its slots, its jobs and their streams."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from msgspec import json

from omnistage.engine import Engine
from omnistage.placement_protocol import (
    CHANGES,
    HOLD,
    IDLE,
    ROUSE,
    Call,
    Failed,
    Fence,
    Fenced,
    Load,
    Offer,
    Quiet,
    Redirect,
    Refused,
    Release,
    ReplicaState,
    Reply,
    Watch,
    worker_decoder,
)
from omnistage.routing.admin.collective import call_stage
from omnistage.routing.router import Router
from omnistage.spec.graph import Node
from omnistage.spec.stage import Stage
from omnistage.transport.arrays import Foreign
from omnistage.transport.codec import kinds_in
from omnistage.transport.devices import Device
from omnistage.transport.link import Link
from omnistage.transport.log import LOG_BUDGET, Log
from omnistage.transport.messages import Message
from omnistage.worker import rpc
from omnistage.worker.changes import Changes
from omnistage.worker.compute_load import ComputeLoad
from omnistage.worker.holds import Holds
from omnistage.worker.idle_sleep import IdleSleep
from omnistage.worker.job import Job
from omnistage.worker.listeners import LINGER_SECONDS, TRIAL_SECONDS, Listeners

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Limits:
    log_bytes: int = LOG_BUDGET
    """For one request."""
    pod_bytes: int = 1 << 30
    """For all requests. Past it the replica takes no new ones."""
    stall_seconds: float = 30


class Service:
    def __init__(
        self,
        stage: Stage,
        engine: Engine,
        dial: Callable[[str, Link], None],
        *,
        compute_load: ComputeLoad | None = None,
        foreign: Foreign | None = None,
        device: Device | None = None,
        limits: Limits | None = None,
        router: Router | None = None,
        callees: Iterable[Node] = (),
    ) -> None:
        """`router` reaches the stages that it calls or conducts. A conductor passes control calls on."""
        self.stage, self.engine, self.foreign, self.device = stage, engine, foreign, device
        self.is_helper = stage.source.is_helper
        """The next stage computes whatever it is not given."""
        self.compute_load, self.limits = compute_load or ComputeLoad(), limits or Limits()
        self.threaded = not inspect.isasyncgenfunction(inspect.unwrap(engine.generate))
        self.jobs: dict[str, Job] = {}
        """Until they are released."""
        self.busy = 0
        self.held_bytes = 0
        self.draining = False
        self._loop = asyncio.get_running_loop()
        self.broken: asyncio.Future[Exception] = self._loop.create_future()
        """Why the engine can never serve again."""
        self.changes = Changes(stage, engine, lambda: self.busy, self._tell_all, self._break)
        self.idle_sleep = IdleSleep(engine, self._is_in_use, self._tell_soon, self._break)
        self.router, self.callees = router, {node.name: node for node in callees}
        self._dial, self._holds = dial, Holds(self.changes.publish_holds)
        self._logs: dict[str, Log] = {}
        self._upstream: dict[str, Link] = {}
        self._running_for: dict[Link, int] = {}
        self._told: dict[Link, Load | None] = {}
        self._told_state: dict[Link, ReplicaState] = {}
        self._telling = False
        self._calls: set[asyncio.Task[None]] = set()
        self._empty = asyncio.Event()
        self._unread = 0
        self._listeners = Listeners()
        self.on_fault: Callable[[BaseException], None] = _log_fault

    @property
    def capacity(self) -> int:
        """An engine may change its own as it runs."""
        return self._slots(self._listeners.limit)

    @property
    def steady_capacity(self) -> int:
        """For autoscaling. It does not come and go with the listeners."""
        return self._slots(self._listeners.learnt_limit)

    def _slots(self, listeners: float) -> int:
        slots = self.engine.max_concurrency or (1 if self.threaded else 32)
        return self.stage.max_concurrency or max(1, int(min(slots, listeners)))

    def keeps_ahead(self, reads_aloud: bool) -> bool:
        if self.engine.keeps_ahead is not None:
            return self.engine.keeps_ahead
        return (reads_aloud or self.stage.output == "audio") and not self.engine.max_concurrency

    def note_speech(self, place: int, spoken: float, computed: float, at_once: float) -> None:
        before = self.capacity
        self._listeners.note(spoken, computed, at_once, place)
        if self.capacity != before:
            self._tell_soon()

    @property
    def state(self) -> str:
        if self.draining or self.broken.done():
            return "draining"
        if self.changes.asleep:
            return "sleeping"
        if self.changes.state.changing:
            return "changing"
        return "full" if self.held_bytes >= self.limits.pod_bytes else "ready"

    def new_link(self) -> Link:
        return Link(self, self._logs, worker_decoder, self._loop.call_soon, self.device)

    def link_to(self, address: str) -> Link:
        if address not in self._upstream:
            self._upstream[address] = link = self.new_link()
            self._dial(address, link)
        return self._upstream[address]

    def default_params(self) -> dict[str, Any]:
        return deepcopy(self.stage.params) if self.stage.params else {}

    async def drain(self) -> None:
        """Take no more work, and return once every stream is released."""
        self.draining = True
        self._tell_soon()
        while self.jobs:
            self._empty.clear()
            await self._empty.wait()

    async def engine_survived(self) -> bool:
        try:
            await rpc.invoke(self.engine.check_health)
        except Exception as error:
            self._break(error)
        return not self.broken.done()

    def hold(self, size: int) -> None:
        before, limit = self.held_bytes, self.limits.pod_bytes
        self.held_bytes += size
        if (before < limit) != (self.held_bytes < limit):
            self._tell_soon()

    def note_unread(self, kind: int) -> None:
        if not kind & self._unread:
            self._unread |= kind
            message = (
                "nobody reads the `%s` that this stage yields: see its `output`, and its readers' `accepts`"
            )
            logger.warning(message, *kinds_in(kind))

    def free_slot(self, job: Job) -> None:
        self.busy -= 1
        if job.has_listener:
            self._listeners.leave()
            self._loop.call_later(LINGER_SECONDS + 0.01, self._tell_soon)
        self.changes.stir()
        if not job.released:
            self._running_for[job.link] -= 1
        self._tell_soon()

    def on_message(self, link: Link, message: Message) -> None:
        try:
            self._handle(link, message)
        except Exception as error:
            if not isinstance(message, Offer | Release | Fence | Redirect):
                raise
            # The link is other requests' too, and goes on. The gateway releases this one.
            logger.exception("a message about %s could not be handled", message.stream)
            link.send(Failed(message.stream, 500, f"the request cannot be read ({type(error).__name__})"))

    def _handle(self, link: Link, message: Message) -> None:
        match message:
            case Offer():
                self._consider(link, message)
            case Release():
                if job := self.jobs.get(message.stream):
                    self._release(job)
            case Fence():
                job = self.jobs.get(message.stream)
                link.send(job.fence(message) if job else Fenced(message.stream, message.round, True, {}))
            case Redirect():
                if job := self.jobs.get(message.stream):
                    job.read_from(message.source)
            case Watch():
                self._told[link] = None
                if message.is_gateway:
                    self._holds.gateways.add(link)
                self._tell(link)
            case Quiet():
                self._holds.on_quiet(link, message.version)
            case Call() if message.method == ROUSE:
                self.idle_sleep.rouse()
            case Call():
                task = self._loop.create_task(self._answer(link, message))
                self._calls.add(task)
                task.add_done_callback(self._calls.discard)

    def on_closed(self, link: Link, reason: str) -> None:
        for job in [job for job in self.jobs.values() if job.link is link]:
            self._release(job)
        self._told.pop(link, None)
        self._told_state.pop(link, None)
        self._running_for.pop(link, None)
        self._holds.on_closed(link)
        self._upstream = {address: other for address, other in self._upstream.items() if other is not link}

    def _consider(self, link: Link, offer: Offer) -> None:
        stale = offer.weights != self.changes.state.weights.version
        if self.busy >= self.capacity or self.state != "ready" or stale or offer.stream in self.jobs:
            self._tell(link)  # first, so that the gateway does not offer it here again
            link.send(Refused(offer.stream))
            return
        self.jobs[offer.stream] = job = Job(self, link, offer)
        self._logs[offer.stream] = job.log
        self.busy += 1
        self._running_for[link] = self._running_for.get(link, 0) + 1
        if job.has_listener and self._listeners.join():
            self._loop.call_later(TRIAL_SECONDS + 0.01, self._tell_soon)
        job.start()
        if len(self._told) > 1 or job.has_listener:
            self._tell_soon()

    def _release(self, job: Job) -> None:
        del self.jobs[job.stream], self._logs[job.stream]
        if job.running:
            self._running_for[job.link] -= 1
            self._tell_soon()
        job.release()
        if not self.jobs:
            self._empty.set()
            self.idle_sleep.note_use()

    def _is_in_use(self) -> bool:
        return bool(self.jobs or self._calls) or self.state != "ready"

    async def _answer(self, link: Link, call: Call) -> None:
        if call.method in self.changes.state.methods:
            try:
                await self.idle_sleep.wake()
            except RuntimeError as error:
                link.send(rpc.failure(call, error))
                return
        if call.member:
            link.send(await self._relay(call))
        elif call.method == HOLD:
            link.send(await self._holds.answer(link, call))
        elif call.method in CHANGES:
            link.send(await self.changes.answer(call))
        else:
            link.send(await rpc.answer(self.engine, call))

    async def _relay(self, call: Call) -> Reply:
        if not self.router or not (pool := self.router.pools.get(call.member)):
            return rpc.failure(call, f"stage {self.stage.name!r} does not conduct it")
        outcomes = await call_stage(pool, call.method, call.arguments, call.seconds, call.version)
        return Reply(call.id, json.encode(outcomes))

    def _break(self, error: Exception) -> None:
        if not self.broken.done():
            self.broken.set_result(error)
            self._tell_soon()

    def _tell_soon(self) -> None:
        if not self._telling:
            self._telling = True
            self._loop.call_soon(self._tell_all)

    def _tell_all(self) -> None:
        self._telling = False
        for link in self._told:
            self._tell(link)

    def _tell(self, link: Link) -> None:
        if (state := self.changes.state) is not self._told_state.get(link):
            self._told_state[link] = state
            link.send(state)
        capacity = self.capacity if self.state == "ready" else 0
        name = IDLE if capacity and self.idle_sleep.asleep else self.state
        load = Load(capacity, self.busy - self._running_for.get(link, 0), name)
        if load != self._told.get(link):
            self._told[link] = load
            link.send(load)


def _log_fault(error: BaseException) -> None:
    logger.error("the engine failed with %s", type(error).__name__, exc_info=error)
