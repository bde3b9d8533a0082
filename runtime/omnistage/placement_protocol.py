"""What gateways and workers tell each other. A placement of a request at a stage is named by its stream."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Raw, Struct, field

from omnistage.transport.link import decoder_for
from omnistage.transport.messages import End, Message, Record

Recovery = Literal["none", "replay", "resume"]
"""How a placement that is lost mid-stream can go on: not at all, from its start, or from its last chunk."""


class Source(Struct, array_like=True):
    """A stream that a placement reads."""

    stage: str
    stream: str
    """In a `Redirect`, empty if the stream ends where it is."""
    address: str | None
    """None: the gateway holds it."""
    via: str
    """The entry of the reader's `inputs` that it comes through. Not `stage`, if it passed that one by."""
    kinds: int
    keep: bool
    whole: list[Record] | None = None
    """All of a small request, which spares its first stage a round trip."""
    first: Record | None = None
    """`Produced.first`."""


class Position(Struct, array_like=True):
    """How far a placement has read a stream."""

    offset: int
    replayable: bool
    end: End | None
    kept: list[Record] | None


SLEEP, WAKE, UPDATE_WEIGHTS = CHANGES = ("sleep", "wake", "update_weights")
"""The methods whose effect lasts, so that replicas which start later must be given it too."""
SPECULATIVE, LIVE_INPUT = TRAITS = ("speculative", "live_input")
"""The attributes of an engine that a gateway goes by."""
HOLD = ":hold"
"""Not an engine's method. See `routing/holds.py`. It takes a list of stages, and an empty one ends it."""
ROUSE = ":rouse"
"""Not an engine's method either, and has no reply. A request is on its way to a replica that is `IDLE`."""
IDLE = "idle"
"""The `Load.state` of a replica that takes work, but has to wake its engine for it."""


class Change(Struct, array_like=True, frozen=True):
    """A call of one of the `CHANGES`. The default stands for a replica as it started."""

    version: int = 0
    """Microseconds since 1970, raised if need be to pass every version that is known. The highest wins."""
    method: str = ""
    arguments: bytes = b"{}"
    model: str = ""
    """Weights are only for replicas with this `ReplicaState.model`."""


class Outcome(Struct, omit_defaults=True):
    """What came of a control call at one replica, or at a stage that has none."""

    stage: str
    replica: str | None
    result: Raw = Raw()
    error: str | None = None


# From a gateway.


class Offer(Message, tag=20):
    stream: str
    request: str
    inputs: list[str]
    sources: list[Source]
    consumers: dict[str, int]
    context: bytes
    """The JSON of `[messages, params, metadata]`."""
    seconds_left: float
    inherited: list[End] = field(default_factory=list)
    """The ends of inputs that had nothing for this stage."""
    resumed: list[Record] = field(default_factory=list)
    weights: int = 0
    """A replica that has another version by now refuses."""


class Fence(Message, tag=21):
    """Take no more from these stages, and say how far you came."""

    stream: str
    round: int
    lost: list[str]


class Redirect(Message, tag=22):
    stream: str
    source: Source


class Release(Message, tag=23):
    stream: str


class Watch(Message, tag=24):
    """Send me your `Load`, now and when it changes."""

    is_gateway: bool = False
    """It knows whole requests, and answers each hold with `Quiet`."""


class Call(Message, tag=25):
    id: int
    method: str
    arguments: bytes
    """A JSON object."""
    seconds: float
    version: int = 0
    """For one of the `CHANGES`."""
    member: str = ""
    """For a conductor: pass it on to this stage's replicas, and reply with their `Outcome`s."""


class Quiet(Message, tag=26):
    """None of my requests is inside the stages of this hold, and none will enter them."""

    version: int


# From a worker.


class Load(Message, tag=40):
    capacity: int
    """0 while the replica takes no work."""
    others: int
    """The slots in use for anything but this gateway's placements, which it counts itself."""
    state: str


class Accepted(Message, tag=41):
    stream: str
    recovery: Recovery


class Refused(Message, tag=42):
    stream: str


class Produced(Message, tag=43):
    """Sent for the first chunk of each kind."""

    stream: str
    kinds: int
    first: Record | None = None
    """The stream's very first chunk, if it is a few words. Its readers start on it while they subscribe."""


class Ended(Message, tag=44):
    """The slot is free too."""

    stream: str
    end: End


class Failed(Message, tag=45):
    stream: str
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    may_start_over: bool = False
    """It lost the replica of a call in mid-answer, which is as if its own had been lost."""


class InputLost(Message, tag=46):
    stream: str
    source: str
    """The stream that cannot be read."""
    reason: str
    permanent: bool


class Fenced(Message, tag=47):
    stream: str
    round: int
    replayable: bool
    positions: dict[str, Position]


class Reply(Message, tag=48):
    id: int
    result: bytes = b"null"
    error: str | None = None
    refused: bool = False
    """The error is the caller's fault, and is fit to show."""


class ReplicaState(Message, tag=49):
    """Sent before the first `Load`, and when it changes. Gateways have no other record of the `CHANGES`."""

    methods: list[str]
    model: str
    weights: Change
    sleep_state: Change
    """The last `sleep` or `wake`."""
    changing: bool
    holds: dict[int, list[str]] | None = None
    """The stages of each hold, by its version. None from a worker that knows of no holds."""
    traits: dict[str, bool] = field(default_factory=dict)
    """Those of the `TRAITS` that its engine sets."""


gateway_decoder = decoder_for(
    Load, Accepted, Refused, Produced, Ended, Failed, InputLost, Fenced, Reply, ReplicaState
)
worker_decoder = decoder_for(Offer, Fence, Redirect, Release, Watch, Call, Quiet)


def merged_end(ends: Iterable[End]) -> End:
    """What passes through a stage that sets nothing. A reason such as `length` outweighs `stop`."""
    merged = End()
    for end in ends:
        if merged.reason in (None, "stop"):
            merged.reason = end.reason or merged.reason
        merged.usage |= end.usage
    return merged
