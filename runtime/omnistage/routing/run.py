"""One request's way through the graph."""

import logging
from collections.abc import Callable
from time import monotonic

from omnistage.placement_protocol import (
    SPECULATIVE,
    Accepted,
    Ended,
    Failed,
    Fenced,
    InputLost,
    Offer,
    Produced,
    Refused,
    merged_end,
)
from omnistage.routing.answer import Answer
from omnistage.routing.failover import Failover
from omnistage.routing.failure import Failure, stage_failure
from omnistage.routing.placement import Placement, State
from omnistage.routing.plan import Edge
from omnistage.routing.replica import Replica
from omnistage.routing.router import Router
from omnistage.routing.run_spec import RunSpec
from omnistage.routing.run_state import RunState
from omnistage.spec.base import stage_of
from omnistage.transport.codec import AUDIO, mask_of
from omnistage.transport.log import SESSION_BYTES
from omnistage.transport.messages import End, Message, Record

logger = logging.getLogger(__name__)
_READABLE = (State.RUNNING, State.ENDED, State.SKIPPED)


class Run(RunState):
    def __init__(
        self, router: Router, spec: RunSpec, on_closed: "Callable[[Run], object] | None" = None
    ) -> None:
        """Raises `Failure` if there is no room for it. Otherwise the caller closes it, whatever happens."""
        router.admit(spec)
        super().__init__(router, spec)
        for step in spec.plan:
            pool = router.pools[step.node.name]
            affinity = spec.affinity if step.node.routes_by_prefix else None
            self.placements[step.name] = Placement(self, step.name, step, pool, affinity)
            pool.demand += 1
            pool.needed += 1
            pool.rouse()
        self.answer = Answer(self)
        self.on_closed = on_closed
        self._failover = Failover(self, self.advance)
        self._under_way = False
        self._seconds = spec.seconds or router.bounds.request_seconds
        self._timer = router.loop.call_later(self._seconds, self._time_out)
        router.runs.add(self)
        self.advance()

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        self._timer.cancel()
        self.router.runs.discard(self)
        for placement in self.placements.values():
            placement.pool.demand -= 1
            placement.pool.dispatch()
        self.router.holds.on_run_ended()
        self.answer.wake()
        if self.on_closed:
            self.on_closed(self)

    def check_complete(self) -> None:
        if self.answer.complete:
            self.close()

    def confirm(self) -> None:
        self.spec.is_speculative = False
        self.advance()

    def trim_input(self) -> int:
        """Drops what a session has sent of its input, and returns the size of the rest."""
        if (log := self.router.logs.get(self._input)) is None:
            return 0
        if log.subscriptions:
            before = log.size
            log.make_room(SESSION_BYTES)
            self.hold(log.size - before)
        return log.size

    def add_input(self, records: list[Record], is_last: bool) -> None:
        """For a run that `is_open`."""
        if log := self.router.logs.get(self._input):
            for record in records:
                log.append(record)
                self.hold(record.size)
            if is_last:
                log.finish(End())
            self.advance()

    def advance(self) -> None:
        """Queue each stage whose turn has come.

        A stage takes a slot only when its inputs hold theirs, so no two requests can wait for each other.
        """
        for placement in self.placements.values():
            if placement.state is not State.PENDING or self.closed or self._failover.active:
                continue
            if self.spec.is_speculative and not _may_speculate(placement):
                continue
            has_input, placed, ended = False, True, True
            for edge in placement.step.edges:
                if origin := self.placements.get(edge.origin):
                    has_input |= bool(origin.produced & edge.kinds)
                    placed &= origin.state in _READABLE
                    ended &= origin.end is not None
                else:
                    has_some, has_all = self._input_so_far(placement, edge.origin)
                    has_input, ended = has_input or has_some, ended and has_all
            absent = placement.step.node.is_helper and not placement.pool.is_up
            if (absent or (ended and not has_input)) and not placement.history.placed:
                placement.state, placement.end = State.SKIPPED, merged_end(self._inherited(placement))
                placement.pool.served += 1
                self.answer.wake()
                self.check_complete()
            elif ended or (placed and has_input and not placement.step.node.needs_whole_input):
                self._enqueue(placement)

    def offer(self, placement: Placement, replica: Replica) -> None:
        placement.times.offered = placement.times.offered or monotonic()
        self._stop_waiting(placement)
        if placement.history.pinned and placement.history.weights != replica.weights:
            self.lose_stream(placement, "its replica was lost, and the others have other weights", True)
            return
        placement.history.weights = replica.weights
        placement.epoch += 1
        placement.stream = f"{self.spec.id}/{placement.name}/{placement.epoch}"
        placement.state, placement.replica = State.OFFERED, replica
        replica.add(placement)
        step = placement.step
        replica.link.send(
            Offer(
                placement.stream,
                self.spec.id,
                step.node.inputs,
                [self._source(placement, edge) for edge in step.edges if self._is_of_use(edge, replica)],
                {stage_of(name): kinds for name, kinds in step.consumers.items()},
                self.spec.contexts[placement.name],
                self.started + self._seconds - monotonic(),
                self._inherited(placement),
                placement.history.resumed,
                weights=replica.weights,
            )
        )

    def lose(self, placement: Placement, reason: str) -> None:
        if not self.closed and placement.replica:
            self._failover.lose(placement, reason)

    def lose_stream(self, producer: Placement, reason: str, permanent: bool) -> None:
        if permanent:
            self.fail(Failure(502, reason, stage=producer.name, code="stage_lost"))
        else:
            self.lose(producer, reason)

    def on_records(self, placement: Placement, records: list[Record]) -> None:
        self.answer.add(placement, records)
        if (reader := placement.history.reader) and reader.end is not None:
            self.check_complete()

    def on_report(self, placement: Placement, report: Message) -> None:
        try:
            self._on_report(placement, report)
        except Exception:  # the link is other requests' too, and goes on
            logger.exception("request %s failed in the router", self.spec.id)
            self.fail(Failure(500, f"the gateway failed; its log has request {self.spec.id}"))

    def _on_report(self, placement: Placement, report: Message) -> None:
        times = placement.times
        match report:
            case Accepted():
                placement.pool.served += not times.accepted
                times.accepted = times.accepted or monotonic()
                self._on_accepted(placement, report)
            case Produced():
                times.first_chunk = times.first_chunk or monotonic()
                if report.kinds & AUDIO:
                    times.first_audio = times.first_audio or monotonic()
                placement.produced = report.kinds
                if report.first:
                    placement.first = report.first
                    if reader := placement.history.reader:
                        reader.start_with(report.first)
            case Ended():
                times.ended = monotonic()
                placement.state, placement.end = State.ENDED, report.end
            case Refused():
                self.unplace(placement)
                placement.state = State.PENDING
                self._failover.excuse(placement)
            case Failed(status=500, code=None):
                id_ = self.spec.id
                self.fail(stage_failure(500, placement.name, f"on request {id_}", report.message, id_))
            case Failed(may_start_over=True) if not placement.retried:
                self._failover.lose(placement, report)
            case Failed():
                name = placement.name
                self.fail(
                    Failure(report.status, report.message, stage=name, param=report.param, code=report.code)
                )
            case InputLost():
                self._on_input_lost(placement, report)
            case Fenced():
                self._failover.on_fenced(placement, report)
        self.advance()

    def _input_so_far(self, placement: Placement, origin: str) -> tuple[bool, bool]:
        """Whether some of a stream of `input_of` is there, and whether all is."""
        if not self.spec.is_open:
            return True, True
        log, kinds = self.log_of(placement, origin), mask_of(placement.step.node.accepts)
        has_some = bool(log.base) or any(record.kind & kinds for record in log.records)
        # A stage that waits for all of its input must start on one that fills the log.
        return has_some, log.end is not None or log.size >= log.budget

    def _on_accepted(self, placement: Placement, accepted: Accepted) -> None:
        assert placement.replica
        history = placement.history
        if history.resumed and accepted.recovery != "resume":
            self.lose_stream(placement, "its replica was lost, and the next cannot go on from there", True)
            return
        self._under_way = history.placed = True
        placement.state = State.RUNNING
        if history.reader is None:
            placement.keep = accepted.recovery == "resume" or placement.step.node.role in (
                "chat",
                "transcription",
            )
            if placement.keep or placement.step.outputs:
                history.reader = self.answer.reader_for(placement)
        history.recovery = accepted.recovery
        self._subscribe(placement)
        if placement.epoch > 1:
            self.redirect_to(placement)

    def _subscribe(self, placement: Placement) -> None:
        if placement.history.reader and placement.replica:
            placement.history.reader.attach(placement.replica.link, placement.stream)

    def _on_input_lost(self, consumer: Placement, lost: InputLost) -> None:
        if lost.permanent and lost.source in self._held_streams:
            self.lose_stream(consumer, f"it cannot read its input: {lost.reason}", True)
        for producer in self.placements.values():
            if producer.stream == lost.source:
                permanent = (
                    lost.permanent and not producer.step.node.is_helper
                )  # whose work can be done again
                self.lose_stream(
                    producer, f"stage {consumer.name!r} cannot read it: {lost.reason}", permanent
                )

    def _enqueue(self, placement: Placement) -> None:
        placement.state = State.QUEUED
        placement.times.queued = placement.times.queued or monotonic()
        placement.pool.enqueue(
            placement, self.spec.client, self.spec.priority, self._under_way, placement.epoch > 0
        )
        if placement.state is State.QUEUED:
            waited = (
                0 if placement.history.placed or placement.retried else monotonic() - placement.times.queued
            )
            seconds = self.router.bounds.queue_seconds - waited
            placement.queue_timer = self.router.loop.call_later(seconds, self._queue_time_out, placement)

    def _is_empty(self, edge: Edge) -> bool:
        return edge.origin in self.placements and self.placements[edge.origin].has_nothing_of(edge.kinds)

    def _is_of_use(self, edge: Edge, replica: Replica) -> bool:
        """What a helper computed with other weights is left out, as if the helper had not been there."""
        origin = self.placements.get(edge.origin)
        stale = origin and origin.step.node.is_helper and origin.history.weights != replica.weights
        return not stale and not self._is_empty(edge)

    def _inherited(self, placement: Placement) -> list[End]:
        return [self.placements[e.origin].end or End() for e in placement.step.edges if self._is_empty(e)]

    def _queue_time_out(self, placement: Placement) -> None:
        replicas, seconds = placement.pool.replicas.values(), self.router.bounds.queue_seconds
        if (left := seconds - placement.pool.seconds_since_held) > 0:
            placement.queue_timer = self.router.loop.call_later(left, self._queue_time_out, placement)
        elif any(replica.load for replica in replicas):
            message = f"no slot came free in {seconds:g} s; try again later"
            self.fail(Failure(429, message, stage=placement.name, code="queue_timeout"))
        else:
            trouble = next((f" ({replica.trouble})" for replica in replicas if replica.trouble), "")
            message = f"no replica became ready in {seconds:g} s{trouble}"
            self.fail(Failure(503, message, stage=placement.name, code="stage_unavailable"))

    def _time_out(self) -> None:
        late = next((name for name, placement in self.placements.items() if placement.end is None), None)
        self.fail(
            Failure(504, f"the request took over {self._seconds:g} s", stage=late, code="request_timeout")
        )


def _may_speculate(placement: Placement) -> bool:
    """A user's own stage may store or send what it reads. One that only transcribes is taken not to."""
    node, pool = placement.step.node, placement.pool
    if (allows := pool.declares(SPECULATIVE)) is None:
        allows = node.role != "custom" or (node.transcribes and not (node.calls or node.is_sink))
    return allows and pool.has_free_slot and not pool.waiting.count
