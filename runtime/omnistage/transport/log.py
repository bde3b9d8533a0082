"""The producer's end of a stream."""

from collections.abc import Callable, Mapping
from typing import Protocol

from omnistage.transport.messages import Chunks, DeviceRecord, End, Gone, Message, Record, Subscribe

LOG_BUDGET = 256 << 20
SESSION_BYTES = 1 << 20
"""Past this, a session's stream drops what it has sent."""
BULK_BYTES = 64 << 10
"""A larger record takes the link's second connection, uncopied."""


class Outlet(Protocol):
    def wake(self, subscription: "Subscription") -> None: ...
    def forget(self, subscription: "Subscription") -> None: ...
    def send(self, message: Message) -> None: ...
    def send_bulk(self, chunks: Chunks, device: str) -> None: ...


class Log:
    """Keeps every record until its budget is reached, so that a consumer can come late or start again."""

    def __init__(self, consumers: Mapping[str, int], budget: int = LOG_BUDGET) -> None:
        """`consumers` names those that will read, each with the kinds that it takes."""
        self.records: list[Record] = []
        self.base = 0
        self.size = 0
        self.budget = budget
        self.end: End | None = None
        self.replayable = True
        self.subscriptions: list[Subscription] = []
        self.on_progress: Callable[[], None] | None = None
        self.on_skip: Callable[[int], None] | None = None
        """Gets the offset before which the only consumer needs nothing."""
        self._kinds = dict(consumers)
        self._offsets = dict.fromkeys(consumers, 0)
        self._dropped_until: dict[int, int] = {}

    def append(self, record: Record) -> None:
        self.records.append(record)
        self.size += record.size
        for subscription in self.subscriptions:
            if not subscription.due:
                subscription.wake()

    def finish(self, end: End) -> None:
        self.end = end
        for subscription in self.subscriptions:
            subscription.wake()

    def make_room(self, budget: int | None = None) -> bool:
        """At the budget, drop what every consumer has been sent. False if the producer has to wait."""
        if self.size >= (self.budget if budget is None else budget):
            unsent = (
                offset
                for offset, record in enumerate(self.records, self.base)
                if any(at <= offset and record.kind & self._kinds[c] for c, at in self._offsets.items())
            )
            self.drop_before(next(unsent, self.base + len(self.records)))
        return self.size < self.budget

    def drop_before(self, offset: int) -> None:
        dropped = self.records[: max(0, offset - self.base)]
        del self.records[: len(dropped)]
        for record in dropped:
            self.base += 1
            self._dropped_until[record.kind] = self.base
            self.size -= record.size

    def skip_to(self, offset: int) -> None:
        if self.on_skip and len(self._offsets) == 1:
            self.on_skip(offset)

    def slowest(self) -> str:
        return min(self._offsets, key=self._offsets.__getitem__, default="")

    def subscribe(self, outlet: Outlet, asked: Subscribe) -> "Subscription | None":
        if any(kind & asked.kinds and asked.offset < until for kind, until in self._dropped_until.items()):
            outlet.send(Gone(asked.id, "its output outgrew the buffer and cannot be read again", True))
            return None
        subscription = Subscription(self, outlet, asked)
        # A consumer that starts again replaces itself. Its old link may be dead and not yet known to be.
        for old in [other for other in self.subscriptions if other.consumer == asked.consumer]:
            old.end_early("the consumer subscribed again", permanent=False)
        self.subscriptions.append(subscription)
        self._kinds[asked.consumer] = asked.kinds
        self._offsets[asked.consumer] = asked.offset
        subscription.wake()
        return subscription

    def sent(self, consumer: str, offset: int | None) -> None:
        """None: the consumer will read no more."""
        if offset is None:
            self._offsets.pop(consumer, None)
        else:
            self._offsets[consumer] = offset
        if self.on_progress:
            self.on_progress()

    def release(self) -> None:
        for subscription in self.subscriptions.copy():
            subscription.end_early("the stream was released", permanent=False)
        self.records = []
        self.size = 0


class Subscription:
    def __init__(self, log: Log, outlet: Outlet, asked: Subscribe) -> None:
        self.id = asked.id
        self.consumer = asked.consumer
        self.due = False
        self._log: Log | None = log
        self._outlet = outlet
        self._kinds, self._device = asked.kinds, asked.device
        self._offset = self._resume_at = asked.offset
        self._credit = asked.credit
        self._turn = 0

    def wake(self) -> None:
        if not self.due:
            self.due = True
            self._outlet.wake(self)

    def grant(self, size: int, skip_to: int = 0) -> None:
        self._credit += size
        if skip_to and self._log:
            self._log.skip_to(skip_to)
        self.wake()

    def pump(self, into: list[Message]) -> None:
        """Pack what is ready and paid for. Any credit at all buys one record, however large."""
        self.due = False
        if (log := self._log) is None:
            return
        records, base = log.records, log.base
        offset, stop = max(self._offset, base), base + len(records)
        small: list[Record] = []
        while offset < stop:
            record = records[offset - base]
            if record.kind & self._kinds:
                if self._credit <= 0:
                    break
                self._credit -= record.size
                if record.buffers and (record.size > BULK_BYTES or type(record) is DeviceRecord):
                    if small:
                        into.append(self._pack(small, log.replayable))
                        small = []
                    self._resume_at = offset + 1
                    self._outlet.send_bulk(self._pack([record], log.replayable), self._device)
                else:
                    self._resume_at = offset + 1
                    small.append(record)
            offset += 1
        self._offset = offset
        if log.end is None or offset < stop:
            if small:
                into.append(self._pack(small, log.replayable))
            log.sent(self.consumer, offset)
        elif offset > stop:
            self.end_early(
                "it is marked deterministic, but gave fewer chunks when it ran again", permanent=True
            )
        else:
            into.append(self._pack(small, log.replayable, log.end))
            self.close(permanent=True)

    def end_early(self, reason: str, permanent: bool) -> None:
        self._outlet.send(Gone(self.id, reason, permanent))
        self.close(permanent)

    def close(self, permanent: bool) -> None:
        if (log := self._log) is not None:
            self._log = None
            self._outlet.forget(self)
            log.subscriptions.remove(self)
            if permanent:
                log.sent(self.consumer, None)

    def _pack(self, records: list[Record], replayable: bool, end: End | None = None) -> Chunks:
        self._turn += 1
        return Chunks(self.id, self._turn, self._resume_at, records, replayable, end)
