"""What one request holds: its placements, the streams that are served from here, and their bytes."""

from collections.abc import Collection, Mapping
from functools import reduce
from operator import or_
from time import monotonic

from omnistage.placement_protocol import (
    Redirect,
    Source,
)
from omnistage.routing.failure import Failure
from omnistage.routing.placement import Placement, State
from omnistage.routing.plan import Edge
from omnistage.routing.recovery import consumers_of
from omnistage.routing.router import Router
from omnistage.routing.run_spec import RunSpec
from omnistage.spec.base import REQUEST
from omnistage.transport.log import BULK_BYTES, Log
from omnistage.transport.messages import DeviceRecord, End, Record


class RunState:
    def __init__(self, router: Router, spec: RunSpec) -> None:
        self.router, self.spec = router, spec
        self.placements: dict[str, Placement] = {}
        self.failure: Failure | None = None
        self.closed = False
        self.started = monotonic()
        self._held_streams: list[str] = []
        self._held_bytes = 0
        self.hold(sum(map(len, spec.contexts.values())))
        self._input = self.serve(f"{spec.id}/{REQUEST}", list(spec.input), None if spec.is_open else End())

    def fail(self, failure: Failure) -> None:
        if not self.closed:
            self.failure = failure
            self.close()

    def close(self) -> None:
        """Cancels what still runs, and releases every stream."""
        self.closed = True
        for placement in self.placements.values():
            self.unplace(placement)
        while self._held_streams:
            self.router.logs.pop(self._held_streams.pop()).release()
        self.hold(-self._held_bytes)
        # A run and its placements refer to each other, so the cycle collector would free these, and late.
        self.spec.input, self.spec.contexts = (), {}

    def has_reached(self, stages: Collection[str]) -> bool:
        return any(p.epoch and p.pool.stage in stages for p in self.placements.values())

    def hold(self, size: int) -> None:
        self._held_bytes += size
        self.router.held_bytes += size

    def serve(self, stream: str, records: list[Record], end: End | None) -> str:
        """Hold a stream here, for stages to read."""
        log = self.open_stream(stream)
        for record in records:
            log.append(record)
        log.end = end
        self.hold(log.size)
        return stream

    def stand_in(self, placement: Placement, records: list[Record], end: End) -> None:
        """Hold a stage's whole stream here, so that it needs no replica."""
        placement.epoch += 1
        placement.stream = self.serve(f"{self.spec.id}/{placement.name}/{placement.epoch}", records, end)
        placement.state, placement.end, placement.lost = State.ENDED, end, False
        placement.produced = reduce(or_, (record.kind for record in records), 0)

    def open_stream(self, stream: str, consumers: Mapping[str, int] | None = None) -> Log:
        self.router.logs[stream] = log = Log(consumers or {})
        self._held_streams.append(stream)
        return log

    def input_of(self, placement: Placement, origin: str) -> str:
        """A stream that is held here and no stage's, such as the one that a stage knows as `request`."""
        return self._input

    def log_of(self, placement: Placement, origin: str) -> Log:
        return self.router.logs[self.input_of(placement, origin)]

    def unplace(self, placement: Placement) -> None:
        """Take it out of its queue, or off its replica."""
        self._stop_waiting(placement)
        if placement.state is State.QUEUED:
            placement.pool.withdraw(placement)
            placement.state = State.PENDING
        if reader := placement.history.reader:
            reader.detach()
        if replica := placement.replica:
            placement.replica = None
            placement.positions = {}
            replica.remove(placement)

    def redirect_to(self, producer: Placement) -> None:
        """Consumers that had this stage's last epoch go on with the present one."""
        for consumer in consumers_of(self.placements, producer):
            position = consumer.positions.get(producer.name)
            if consumer.replica and position and position.end is None:
                del consumer.positions[producer.name]
                edge = next(edge for edge in consumer.step.edges if edge.origin == producer.name)
                consumer.replica.link.send(Redirect(consumer.stream, self._source(consumer, edge)))

    def _stop_waiting(self, placement: Placement) -> None:
        if placement.queue_timer:
            placement.queue_timer.cancel()
            placement.queue_timer = None

    def _source(self, consumer: Placement, edge: Edge) -> Source:
        if (origin := self.placements.get(edge.origin)) is None:
            log = self.router.logs.get(stream := self.input_of(consumer, edge.origin))
            whole = (
                log.records
                if log and log.end is not None and not log.base and log.size < BULK_BYTES
                else None
            )
            if whole and DeviceRecord in map(type, whole):  # a call's input that is still on a GPU
                whole = None
            return Source(edge.origin, stream, None, edge.via, edge.kinds, False, whole)
        address = origin.replica.address if origin.replica else None
        return Source(
            origin.name, origin.stream, address, edge.via, edge.kinds, origin.keep, first=origin.first
        )
