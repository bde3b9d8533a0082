"""Two peers' conversation: any number of streams in both directions, and their owners' own messages."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any, Protocol, cast

from msgspec import msgpack

from omnistage.transport.devices import Device
from omnistage.transport.log import Log, Subscription
from omnistage.transport.messages import (
    TRANSPORT_MESSAGES,
    Buffer,
    Bye,
    Chunks,
    Credit,
    DeviceRecord,
    Gone,
    Mapped,
    Message,
    Piece,
    Pieced,
    Record,
    Share,
    Subscribe,
    Taken,
    Unsubscribe,
)
from omnistage.transport.pieces import Receiver, Sender
from omnistage.transport.reader import Reader

logger = logging.getLogger(__name__)
encode = msgpack.Encoder().encode

Decoder = msgpack.Decoder[list[Message]]


def decoder_for(*messages: type[Message]) -> Decoder:
    """Decodes a frame of the transport's own messages and these."""
    union: Any = reduce(or_, (*TRANSPORT_MESSAGES, *messages))
    return msgpack.Decoder(list[union])


class Wire(Protocol):
    """What carries a link. Each method keeps its own order."""

    def transmit(self, frame: bytes) -> None: ...
    def transmit_bulk(self, frame: bytes, buffers: Sequence[Buffer]) -> None: ...
    def hang_up(self, reason: str) -> None: ...


class Peer(Protocol):
    """What a link's owner is told."""

    def on_message(self, link: "Link", message: Message) -> None: ...
    def on_closed(self, link: "Link", reason: str) -> None: ...


class Link:
    def __init__(
        self,
        peer: Peer,
        logs: Mapping[str, Log],
        decoder: Decoder,
        soon: Callable[[Callable[[], None]], Any],
        device: Device | None = None,
    ) -> None:
        """`soon` defers a call until the work at hand is done: all that it sends then shares one frame.

        `device` is where the owner wants the tensors that it reads.
        """
        self.name = ""
        self.revision = ""
        self.closed = False
        self.readers: dict[int, Reader] = {}
        self._peer, self._logs, self._decoder, self._soon = peer, logs, decoder, soon
        self._wire: Wire | None = None
        self._open = False
        self._subscriptions: dict[int, Subscription] = {}
        self._outbox: list[Message] = []
        self._due: list[Subscription] = []
        self._flushing = False
        self._last_id = 0
        self._sender: Sender | None = None
        self._receiver = Receiver(self, device) if device else None

    def connect(self, wire: Wire) -> None:
        self._wire = wire

    def open(self) -> None:
        """The handshake is done. What was sent before it goes now."""
        self._open = True
        self._flush()

    def close(self, reason: str) -> None:
        if self.closed:
            return
        self.closed = True
        self._outbox.clear()
        for side in filter(None, (self._sender, self._receiver)):
            side.close()
        if self._wire is not None:
            self._wire.hang_up(reason)
        for subscription in list(self._subscriptions.values()):
            subscription.close(permanent=False)
        self._peer.on_closed(self, reason)
        for reader in list(self.readers.values()):
            reader.lose(reason)

    def next_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def send(self, message: Message) -> None:
        if not self.closed:
            self._outbox.append(message)
            self._flush_soon()

    def send_bulk(self, chunks: Chunks, device: str) -> None:
        (record,) = chunks.records
        if type(record) is DeviceRecord:
            self._sender = self._sender or Sender(self)
            self._sender.send(chunks, device)  # later chunks can overtake it, and wait for their turn
        else:
            chunks.records = [Record(record.kind, record.size, record.head)]
            self.transmit_bulk(chunks, cast(Sequence[Buffer], record.buffers))

    def transmit_bulk(self, message: Message, buffers: Sequence[Buffer]) -> None:
        if self._wire is not None and not self.closed:
            self._wire.transmit_bulk(encode([message]), buffers)

    def wake(self, subscription: Subscription) -> None:
        self._due.append(subscription)
        self._flush_soon()

    def forget(self, subscription: Subscription) -> None:
        self._subscriptions.pop(subscription.id, None)

    def receive(self, frame: Buffer | bytes, buffers: Sequence[Buffer] = ()) -> None:
        """A frame that cannot be understood ends this link, and nothing else."""
        try:
            messages = self._decoder.decode(frame)
            if buffers:
                match messages:
                    case [Chunks(records=[record])]:
                        record.buffers = tuple(buffers)
                    case [Piece() | Pieced()]:
                        pass
                    case _:
                        raise ValueError("buffers came without a record")
        except (ValueError, RecursionError) as error:
            self.close(f"the peer sent a frame that is not ours ({error})")
            return
        try:
            for message in messages:
                if not self.closed:
                    self._dispatch(message, buffers)
        except Exception as error:
            logger.exception("closing the link to %s: a message could not be handled", self.name)
            self.close(f"a message could not be handled ({type(error).__name__})")

    def _dispatch(self, message: Message, buffers: Sequence[Buffer]) -> None:
        if type(message) is Chunks:
            if reader := self.readers.get(message.id):
                reader.receive(message)
        elif type(message) is Subscribe:
            if message.id in self._subscriptions:
                self.close("the peer used a subscription's number twice")
            elif (log := self._logs.get(message.stream)) is None:
                self.send(Gone(message.id, "the stream is not here", False))
            elif started := log.subscribe(self, message):
                self._subscriptions[message.id] = started
        elif type(message) is Credit:
            if subscription := self._subscriptions.get(message.id):
                subscription.grant(message.size, message.skip_to)
        elif type(message) is Unsubscribe:
            if subscription := self._subscriptions.get(message.id):
                subscription.close(message.permanent)
        elif type(message) is Gone:
            if reader := self.readers.get(message.id):
                reader.lose(message.reason, message.permanent)
        elif type(message) is Bye:
            self.close(message.reason)
        elif self._receiver and isinstance(message, Piece | Pieced | Share):
            self._receiver.receive(message, buffers)
        elif self._sender and isinstance(message, Mapped | Taken):
            self._sender.receive(message)
        else:
            self._peer.on_message(self, message)

    def _flush_soon(self) -> None:
        if not self._flushing:
            self._flushing = True
            self._soon(self._flush)

    def _flush(self) -> None:
        if not self._open or self.closed:
            return
        assert self._wire is not None
        # Chunks go first, so that a reply proves that all which was ready before it has been sent.
        batch: list[Message] = []
        while self._due:
            due, self._due = self._due, []
            for subscription in due:
                subscription.pump(batch)
        batch += self._outbox
        self._outbox.clear()
        self._flushing = False
        if batch and not self.closed:
            try:
                frame = encode(batch)
            except (TypeError, ValueError, OverflowError) as error:
                logger.exception("closing the link to %s: a message could not be encoded", self.name)
                self.close(f"a message could not be encoded ({type(error).__name__})")
            else:
                self._wire.transmit(frame)
