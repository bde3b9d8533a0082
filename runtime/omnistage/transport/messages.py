"""What travels on a link, as MessagePack arrays.

Peers of one protocol version may differ in age, so a message only ever gains fields, last and with a default.
"""

from typing import TYPE_CHECKING

from msgspec import Struct

PROTOCOL_VERSION = 1
ALL_KINDS = 0xFFFF

if TYPE_CHECKING:
    from omnistage.transport.devices import DeviceArray

    Buffer = bytearray | memoryview
    Held = Buffer | DeviceArray
else:
    Buffer = Held = bytearray  # decoded as a copy, which is aligned and writable


class Message(Struct, array_like=True):
    pass


class Record(Struct, array_like=True, gc=False):
    """One encoded chunk."""

    kind: int
    """One bit, so that a set of kinds is a mask."""
    size: int
    """What it costs in credit and budget."""
    head: bytes
    buffers: tuple[Held, ...] = ()


class DeviceRecord(Record, gc=False):
    """Some of its buffers are on a device, so it cannot be put in a message as it is."""


class End(Struct, array_like=True):
    reason: str | None = None
    usage: dict[str, tuple[int, int, int]] = {}
    """Prompt, completion and cached tokens, by the stage that counted them, so a diamond counts each once."""
    computing: list[tuple[float, float]] = []
    """When the stage's engine computed and did not wait, in seconds since it took the request."""
    work: dict[str, float] = {}
    """Replica-seconds, which are seconds computed over slots: the stage's, and those of its calls."""


class Hello(Message, tag=1):
    version: int
    pipeline: str
    name: str
    nonce: bytes


class Welcome(Message, tag=2):
    version: int
    stage: str
    revision: str
    proof: bytes


class Bye(Message, tag=3):
    reason: str


class Subscribe(Message, tag=4):
    id: int
    stream: str
    consumer: str
    kinds: int
    offset: int
    credit: int
    device: str = ""
    """The name of the GPU that the consumer wants its tensors on. Only then is it sent `Piece`s."""


class Chunks(Message, tag=5):
    id: int
    turn: int
    """Counts a subscription's messages, since large ones take another connection and can be overtaken."""
    offset: int
    """Where to go on from after these records."""
    records: list[Record]
    replayable: bool = True
    """False once the producer's output depends on timing, so that a second run could differ."""
    end: End | None = None


class Credit(Message, tag=6):
    id: int
    size: int
    skip_to: int = 0
    """The consumer has no use for the records before this offset. It may get some all the same."""


class Unsubscribe(Message, tag=7):
    id: int
    permanent: bool


class Gone(Message, tag=8):
    """The subscription is over before the stream's end."""

    id: int
    reason: str
    permanent: bool
    """The stream is there, but can never give this consumer what it asked for."""


class Piece(Message, tag=9):
    """The next part of an array of the record that a `Pieced` will bring."""

    id: int
    turn: int
    place: int
    """The array's, among the record's buffers."""
    whole: int
    size: int
    start: int | None = None
    """Where it lies in the producer's shared memory. None: its bytes come with this message."""


class Pieced(Message, tag=10):
    """One record. Its buffers come with this message, and are empty for the arrays that came in pieces."""

    chunks: Chunks


class Share(Message, tag=11):
    """The producer is on the consumer's GPU, and offers it some memory there."""

    handle: bytes


class Mapped(Message, tag=12):
    """The answer to a `Share`, if it could be opened."""


class Taken(Message, tag=13):
    """The piece that lay at `start` is copied, and may be written over."""

    start: int


TRANSPORT_MESSAGES = (
    *(Hello, Welcome, Bye, Subscribe, Chunks, Credit, Unsubscribe, Gone),
    *(Piece, Pieced, Share, Mapped, Taken),
)
