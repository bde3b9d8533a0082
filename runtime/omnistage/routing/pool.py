"""A stage's replicas, and the requests that wait for one of their slots."""

from collections import OrderedDict

from omnistage.gauge import Gauge
from omnistage.routing.placement import Placement
from omnistage.routing.replica import Replica
from omnistage.routing.upkeep import Upkeep


class Pool:
    def __init__(self, stage: str) -> None:
        self.stage = stage
        self.replicas: dict[str, Replica] = {}
        self.upkeep = Upkeep(self)
        self.waiting = Gauge()
        self.demand = 0
        """Live requests that need this stage, whether or not its turn has come."""
        self.needed = 0
        """Requests that have ever needed it: a short one falls between two looks at `demand`."""
        self._under_way: OrderedDict[Placement, None] = OrderedDict()
        self._new: OrderedDict[Placement, None] = OrderedDict()
        self._offers = 0

    @property
    def is_up(self) -> bool:
        return any(replica.capacity for replica in self.replicas.values())

    def enqueue(self, placement: Placement, under_way: bool, first: bool) -> None:
        """A waiting request is bound to no replica, so that a new one takes over the backlog at once."""
        if not self.waiting.count and (replica := self._least_loaded(placement)):
            self._offer(placement, replica)
            return
        queue = self._under_way if under_way else self._new
        queue[placement] = None
        queue.move_to_end(placement, last=not first)
        self.waiting.add(1)

    def withdraw(self, placement: Placement) -> None:
        for queue in (self._under_way, self._new):
            if placement in queue:
                del queue[placement]
                self.waiting.add(-1)

    def dispatch(self) -> None:
        while queue := self._under_way or self._new:
            placement = next(iter(queue))
            if not (replica := self._least_loaded(placement)):
                return
            self.withdraw(placement)
            self._offer(placement, replica)

    def _offer(self, placement: Placement, replica: Replica) -> None:
        self._offers += 1
        replica.last_offer = self._offers
        placement.run.offer(placement, replica)

    def _least_loaded(self, placement: Placement) -> Replica | None:
        return min(
            (replica for replica in self.upkeep.candidates(placement) if replica.busy < replica.capacity),
            key=lambda r: (r is placement.avoid, r.busy / r.capacity, r.last_offer),
            default=None,
        )
