"""What a client asks for, in the graph's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from omnistage.routing.plan import Plan
from omnistage.transport.messages import Record


@dataclass(frozen=True, slots=True)
class Order:
    id: str
    """Unique among all gateways, since it names the request's streams."""
    plan: Plan
    input: Sequence[Record]
    contexts: Mapping[str, bytes]
    """Each stage's `Offer.context`."""
    streamed: bool
    """If not, the client sees nothing before the end, and so any stage can start over."""
    seconds: float | None = None
    """A time limit shorter than the gateway's own."""
