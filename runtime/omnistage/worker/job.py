"""One request at one replica: from the offer, through the engine, to the release of its stream."""

import asyncio
import logging
from collections.abc import AsyncIterator
from functools import partial, reduce
from operator import or_
from time import monotonic, time
from typing import TYPE_CHECKING, Any, cast

from msgspec import json

from omnistage.chunks import Chunk
from omnistage.engine import Request, RequestError, StageError
from omnistage.placement_protocol import (
    Accepted,
    Ended,
    Failed,
    Fence,
    Fenced,
    InputLost,
    Offer,
    Position,
    Produced,
    Recovery,
    Source,
    merged_end,
)
from omnistage.playback import Playback
from omnistage.telemetry import tracing
from omnistage.telemetry.logs import request_id
from omnistage.transport.codec import AUDIO, kinds_in, seconds_of, to_chunk, to_record
from omnistage.transport.link import Link
from omnistage.transport.log import SESSION_BYTES, Log
from omnistage.transport.messages import End, Record
from omnistage.worker import metrics
from omnistage.worker.calls import Calls, usage_key
from omnistage.worker.compute_load import Clock
from omnistage.worker.inbox import Feed, Inbox, View
from omnistage.worker.speech_input import SpeechView
from omnistage.worker.threads import in_thread, wait_from_thread

if TYPE_CHECKING:
    from omnistage.worker.service import Service

logger = logging.getLogger(__name__)

_TURN_SECONDS = 0.001
"""A generator that never waits gives up the loop this often, so that its chunks leave and others run."""
_FIRST_BYTES = 4096
_FAULTS = (Exception, SystemExit, KeyboardInterrupt)
"""An engine that calls `sys.exit` for one request must not end the others."""
_LOOKS_A_STALL = 30


class Stalled(Exception):
    pass


class Job:
    def __init__(self, service: "Service", link: Link, offer: Offer) -> None:
        self.link, self.stream = link, offer.stream
        self.log = Log(offer.consumers, service.limits.log_bytes)
        self.log.on_skip = self._skip_to if service.is_helper else None
        self.released = False
        self.running = True
        self._service, self._offer = service, offer
        self._kinds = 0
        self._turn_ends = 0.0
        self._inbox = inbox = Inbox(self, service.foreign, service.device)
        for source in offer.sources:
            inbox.feeds[source.stage] = Feed(inbox, service.stage.name, source, self._on_lost)
        messages, params, metadata, *rest = json.decode(offer.context)
        self._hints: dict[str, Any] = rest[0] if rest else {}
        self._when_read = self._spare_the_replica if service.is_helper else None
        if "session" in self._hints:
            self._when_read = self._keep_little
        self.log.on_progress = self._when_read
        self._playback = Playback()
        self._clock = Clock(service.compute_load)
        if (aloud := service.engine.reads_aloud) is None:
            aloud = bool(self._hints.get("aloud"))
        view = SpeechView if aloud else View
        speaks = service.keeps_ahead(aloud)
        self._clock.on_speech = partial(service.note_speech, service.busy + 1) if speaks else None
        self.has_listener = speaks and "listener" in self._hints
        self._calls = Calls(service, self, self._hints) if service.callees else None
        self._wanted = reduce(or_, offer.consumers.values(), 0)
        self.request = Request(
            id=offer.request,
            input=view(inbox, inbox.feeds_via(None)),
            inputs={name: view(inbox, inbox.feeds_via(name)) for name in offer.inputs},
            messages=messages,
            params=service.default_params() | params,
            metadata=metadata,
            deadline=time() + offer.seconds_left,
            wanted=kinds_in(self._wanted),
            affinity=(self._hints.get("affinity") or [""])[0],
            resumed=[to_chunk(record, service.stage.name, service.foreign) for record in offer.resumed],
            caller=self._calls,
            clock=self._clock,
            skip_input=lambda stage, offset: inbox.feeds[stage].reader.skip_to(offset),
        )

    @property
    def is_resting_session(self) -> bool:
        """It keeps others from its slot, so it is queue depth though nothing is computed."""
        return "session" in self._hints and self.running and not self._clock.computing

    def start(self) -> None:
        self.link.send(Accepted(self.stream, self._recovery()))
        self._clock.run(True)
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(self._on_done)
        for source in self._offer.sources:
            self.read_from(source)
        for record in self._offer.resumed:
            self._append(record)

    def read_from(self, source: Source) -> None:
        feed = self._inbox.feeds.get(source.stage)
        if feed and feed.reader.end is None and not self._inbox.closed:
            feed.source = source
            if source.whole is not None or not source.stream:
                feed.reader.take(source.whole or [], feed.reader.offset, End())
                return
            if source.first:
                feed.reader.start_with(source.first)
            link = self._service.link_to(source.address) if source.address else self.link
            feed.reader.attach(link, source.stream, device.name if (device := self._service.device) else "")

    def fence(self, fence: Fence) -> Fenced:
        positions = {}
        for stage in self._inbox.feeds.keys() & fence.lost:
            reader = self._inbox.feeds[stage].reader
            reader.detach()
            positions[stage] = Position(reader.offset, reader.replayable, reader.end, reader.kept)
        return Fenced(self.stream, fence.round, self.log.replayable, positions)

    def release(self) -> None:
        self.released = True
        self._close_inputs()
        self._service.hold(-self.log.size)
        self.log.release()
        self._task.cancel()

    def _close_inputs(self) -> None:
        self._inbox.close()
        if self._calls:
            self._calls.close()

    def _recovery(self) -> Recovery:
        engine = self._service.engine
        if "session" in self._hints:
            return "none"
        try:
            if engine.can_resume(self.request):
                return "resume"
        except _FAULTS as error:
            self._service.on_fault(error)
        return "replay" if engine.deterministic else "none"

    async def _run(self) -> Ended | Failed | None:
        request_id.set(self.request.id)
        with tracing.span(self._service.stage.name, self.request.id, self._hints) as span:
            report = await self._generate()
            if isinstance(report, Failed):
                tracing.mark_failed(span, str(report.status))
            return report

    async def _generate(self) -> Ended | Failed | None:
        service = self._service
        try:
            if service.idle_sleep.asleep:
                await service.idle_sleep.wake()
            if service.threaded:
                await self._generate_in_thread()
            else:
                await self._emit_all(cast(AsyncIterator[Chunk], service.engine.generate(self.request)))
            service.compute_load.progress_at = monotonic()
            return Ended(self.stream, self._end())
        except RequestError as error:
            param, code = (None if field is None else _text(field) for field in (error.param, error.code))
            return Failed(self.stream, error.status, _text(error), param, code)
        except StageError as error:
            return Failed(self.stream, error.status, _text(error), None, error.code, error.may_start_over)
        except Stalled as error:
            if service.is_helper:
                logger.warning("%s, and other requests wait: the next stage computes the rest", error)
                return Ended(self.stream, self._end())
            return Failed(self.stream, 504, str(error), code="stalled")
        except _FAULTS as error:
            if not await service.engine_survived():
                return None  # the process is about to exit, and the gateway then moves the request
            self._service.on_fault(error)
            return Failed(self.stream, 500, type(error).__name__)

    def _on_done(self, task: asyncio.Task[Ended | Failed | None]) -> None:
        self.running = False
        self._clock.run(False)
        self._close_inputs()
        cancelled = task.cancelled() or task.exception() is not None
        report = Failed(self.stream, 500, "the engine cancelled its own work") if cancelled else task.result()
        if report and not self.released:
            if isinstance(report, Ended):
                self.log.finish(report.end)
            self.link.send(report)
        self._service.free_slot(self)
        # A job and its inbox refer to each other, so the cycle collector would free these, and late.
        self.request.messages = self.request.resumed = ()
        self._offer.context, self._offer.resumed = b"", []
        outcome = "cancelled" if self.released else "ended" if isinstance(report, Ended) else "failed"
        self._inbox.loop.call_soon(self._record, outcome)  # after the report has left

    def _record(self, outcome: str) -> None:
        stage, playback = self._service.stage.name, self._playback
        metrics.jobs.labels(stage, outcome).inc()
        metrics.compute_seconds.labels(stage).observe(self._clock.seconds)
        for source, feed in self._inbox.feeds.items():
            metrics.edge_bytes.labels(source, stage).inc(feed.reader.received)
        if playback.seconds:
            metrics.audio_seconds.labels(stage).inc(playback.seconds)
            metrics.real_time_factor.labels(stage).observe(self._clock.seconds / playback.seconds)
            metrics.underruns.labels(stage).inc(playback.underruns if self._hints.get("streamed") else 0)

    async def _emit_all(self, chunks: AsyncIterator[Chunk]) -> None:
        log, compute_load, foreign = self.log, self._service.compute_load, self._service.foreign
        try:
            async for chunk in chunks:
                if self.released:  # the engine swallowed its cancellation
                    return
                self._append(to_record(chunk, foreign))
                compute_load.progress_at = now = monotonic()
                if log.size >= log.budget:
                    await self._wait_for_room()
                elif now > self._turn_ends:
                    await asyncio.sleep(0)
                    self._turn_ends = monotonic() + _TURN_SECONDS
        finally:
            if close := getattr(chunks, "aclose", None):
                await close()

    async def _generate_in_thread(self) -> None:
        loop = asyncio.get_running_loop()

        async def emit(record: Record) -> None:
            if not self.released:
                self._append(record)
                self._service.compute_load.progress_at = monotonic()
                await self._wait_for_room()

        def generate() -> AsyncIterator[Chunk] | None:
            chunks = self._service.engine.generate(self.request)
            if isinstance(chunks, AsyncIterator):  # a plain function that hands on an async generator
                return chunks
            try:
                for chunk in chunks:
                    wait_from_thread(loop, partial(emit, to_record(chunk, self._service.foreign)))
                    if self.released:
                        break
            finally:
                if close := getattr(chunks, "close", None):
                    close()
            return None

        thread = in_thread(generate)
        try:
            handed_on = await asyncio.shield(thread)
        except asyncio.CancelledError:
            # A thread cannot be interrupted. It stops at its next read or yield, and holds its slot.
            if self.log.on_progress:
                self.log.on_progress()
            await asyncio.gather(thread, return_exceptions=True)
            raise
        if handed_on is not None:
            await self._emit_all(handed_on)

    def _append(self, record: Record) -> None:
        self.log.append(record)
        self._service.hold(record.size)
        if record.kind == AUDIO:
            self._playback.add(seconds := seconds_of(record), monotonic())
            self._clock.note_speech(seconds)
            if self._calls:
                self._calls.is_heard = "listener" in self._hints
        if not record.kind & self._kinds:
            few_words = not record.buffers and record.size <= _FIRST_BYTES
            first = record if few_words and not self._kinds and self.log.replayable else None
            self._kinds |= record.kind
            if not record.kind & self._wanted:
                self._service.note_unread(record.kind)
            self.link.send(Produced(self.stream, self._kinds, first))

    async def _wait_for_room(self) -> None:
        log, seconds = self.log, self._service.limits.stall_seconds
        deadline = monotonic() + seconds
        while not self._make_room(log.budget):
            if monotonic() >= deadline and not self._may_wait_longer():
                reader = "the client" if log.slowest() == "gateway" else f"stage {log.slowest()!r}"
                full = f"its {log.budget / 2**20:g} MiB buffer is full"
                raise Stalled(f"{full}, and {reader} read nothing for {seconds:g} s")
            progress: asyncio.Future[None] = self._inbox.loop.create_future()
            log.on_progress = partial(_settle, progress)
            timer = self._inbox.loop.call_later(seconds / _LOOKS_A_STALL, log.on_progress)
            self.pause()
            try:
                await progress
            finally:
                timer.cancel()
                log.on_progress = self._when_read
                self.go_on()

    def _may_wait_longer(self) -> bool:
        """A busy decode stage is no fault. But the blocks that wait for it may be what other prompts lack."""
        service = self._service
        others = service.compute_load.computing.count - self._clock.computing
        stuck = others and monotonic() - service.compute_load.progress_at >= service.limits.stall_seconds
        return service.is_helper and not stuck

    def _spare_the_replica(self) -> None:
        """What has been read is kept only for a retry, which can do without it."""
        if 2 * self._service.held_bytes > self._service.limits.pod_bytes:
            self._make_room(0)

    def _keep_little(self) -> None:
        self._make_room(SESSION_BYTES)

    def _skip_to(self, offset: int) -> None:
        before, self.request.wanted_from = self.log.size, offset
        self.log.drop_before(offset)
        self._service.hold(self.log.size - before)

    def _make_room(self, budget: int) -> bool:
        before = self.log.size
        room = self.log.make_room(budget)
        self._service.hold(self.log.size - before)
        return room

    def pause(self) -> None:
        """The engine waits for input or for room."""
        self._clock.pause()

    def go_on(self) -> None:
        self._clock.go_on()
        if self._kinds:  # the first chunk always leaves at once
            self._turn_ends = self._clock.since + _TURN_SECONDS

    def _end(self) -> End:
        ends = (feed.reader.end for feed in self._inbox.feeds.values())
        end = merged_end([*self._offer.inherited, *filter(None, ends)])
        end.computing = self._clock.spans()
        end.work = {self._service.stage.name: self._clock.seconds_so_far() / self._service.steady_capacity}
        if self.request.finish_reason is not None:
            end.reason = _text(self.request.finish_reason)
        if usage := self.request.usage:
            counts = int(usage.prompt_tokens), int(usage.completion_tokens), int(usage.cached_tokens)
            if not all(0 <= count < 1 << 53 for count in counts):
                raise ValueError(f"{usage} holds no counts of tokens")
            end.usage = {self._service.stage.name: counts}
        if self._calls:
            self._calls.close()
            end.usage[usage_key(self._service.stage.name)] = self._calls.usage
            end.work |= self._calls.work
        return end

    def merge(self) -> None:
        """What the engine reads now depends on timing."""
        self.log.replayable = False

    def _on_lost(self, feed: Feed, reason: str, permanent: bool) -> None:
        self.link.send(InputLost(self.stream, feed.source.stream, reason, permanent))


def _settle(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _text(value: object) -> str:
    return str(value)[:2000].encode(errors="replace").decode()
