"""The consumer's end of a stream."""

import logging
from collections.abc import Callable
from typing import Protocol

from omnistage.transport.messages import Chunks, Credit, End, Message, Record, Subscribe, Unsubscribe

logger = logging.getLogger(__name__)
KEEP_BYTES = 16 << 20
"""The most that a reader keeps for a resume: about 100,000 tokens, each in its own chunk."""


class Inlet(Protocol):
    readers: dict[int, "Reader"]

    def next_id(self) -> int: ...
    def send(self, message: Message) -> None: ...


class Reader:
    """Gives each record once and in order, also across subscriptions to one stream's later epochs."""

    def __init__(
        self,
        consumer: str,
        kinds: int,
        window: int,
        on_records: Callable[[list[Record]], None],
        on_lost: Callable[[str, bool], None],
        keep: bool = False,
    ) -> None:
        """`on_records` is also called at the end. `on_lost` gets a reason, and whether it is for good."""
        self.offset = 0
        self.end: End | None = None
        self.replayable = True
        self.kept: list[Record] | None = [] if keep else None
        """Every record so far, from which a lost producer can be resumed."""
        self._consumer, self._kinds, self._window = consumer, kinds, window
        self._on_records, self._on_lost = on_records, on_lost
        self._inlet: Inlet | None = None
        self._id = self._turn = self._ahead = 0
        self._early: dict[int, Chunks] = {}
        self.received = self._consumed = self._granted = 0

    def attach(self, inlet: Inlet, stream: str, device: str = "") -> None:
        """`device` names the link's, for tensors to come straight to it. What is kept stays on the host."""
        self.detach()
        if self.end is None:
            self._inlet, self._id, self._turn, self._ahead = inlet, inlet.next_id(), 0, 0
            self._granted = self._consumed
            inlet.readers[self._id] = self
            credit = self._window - (self.received - self._consumed)
            device = device if self.kept is None else ""
            inlet.send(Subscribe(self._id, stream, self._consumer, self._kinds, self.offset, credit, device))

    def detach(self, permanent: bool = False) -> None:
        """Nothing more is taken from this subscription, not even what is on its way."""
        if self._inlet is not None:
            self._inlet.send(Unsubscribe(self._id, permanent))
            self._leave()

    def start_with(self, first: Record) -> None:
        """The stream's first record has come another way, before or after `attach`."""
        if self.offset == 0 and self.end is None and first.kind & self._kinds:
            self._ahead = 1
            self.take([first], 1, None)

    def receive(self, chunks: Chunks) -> None:
        if chunks.turn != self._turn + 1:
            self._early[chunks.turn] = chunks  # bounded by the credit that we gave
            return
        while True:
            self._turn += 1
            if self._ahead:
                chunks.records, self._ahead = chunks.records[1:], 0
            self.replayable = self.replayable and chunks.replayable
            self.take(chunks.records, chunks.offset, chunks.end)
            if self._turn + 1 not in self._early:
                return
            chunks = self._early.pop(self._turn + 1)

    def take(self, records: list[Record], offset: int, end: End | None) -> None:
        self.offset = offset
        for record in records:
            self.received += record.size
        if self.kept is not None:
            if self.received > KEEP_BYTES:
                self.kept = None
            else:
                self.kept += records
        if end is not None:
            self.end = end
            self._leave()
        try:
            self._on_records(records)
        except Exception as error:  # the link is other streams' too, and goes on
            logger.exception("a stream's chunks could not be handled")
            self.end = None
            self.detach(permanent=True)
            self._on_lost(f"its chunks could not be handled ({type(error).__name__})", True)

    def consumed(self, size: int) -> None:
        self._consumed += size
        if (self._consumed - self._granted) * 2 >= self._window and self._inlet is not None:
            self._inlet.send(Credit(self._id, self._consumed - self._granted))
            self._granted = self._consumed

    def skip_to(self, offset: int) -> None:
        if self._inlet is not None:
            self._inlet.send(Credit(self._id, 0, offset))

    def lose(self, reason: str, permanent: bool = False) -> None:
        if self._inlet is not None:
            self._leave()
            self._on_lost(reason, permanent)

    def _leave(self) -> None:
        if self._inlet is not None:
            self._inlet.readers.pop(self._id, None)
            self._inlet = None
        self._early.clear()
