"""What a client asks for, in the graph's terms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from omnistage.routing.affinity import Affinity
from omnistage.routing.fair_queue import Client
from omnistage.routing.plan import Plan
from omnistage.transport.messages import Record


@dataclass(slots=True)
class Tally:
    """The bytes of a whole answer so far. All of a request's choices share one."""

    size: int = 0


@dataclass(slots=True)
class RunSpec:
    id: str
    """Unique among all gateways, since it names the request's streams."""
    plan: Plan
    input: Sequence[Record]
    contexts: Mapping[str, bytes]
    """Each stage's `Offer.context`."""
    streamed: bool
    """If not, the client sees nothing before the end, and so any stage can start over."""
    seconds: float | None = None
    """A time limit in place of the router's own."""
    tally: Tally = field(default_factory=Tally)
    client: Client = field(default_factory=Client)
    priority: int = 0
    """Among its client's requests. Lower is sooner."""
    affinity: Affinity | None = None
    is_open: bool = False
    """More input follows."""
    is_speculative: bool = False
    """It may be thrown away. Until it is confirmed it joins no queue, and only stages that allow it run."""
    count: Callable[[int], None] | None = None
    """Counts the answer's bytes as they arrive, in place of the run. Its `Failure` fails the run."""
