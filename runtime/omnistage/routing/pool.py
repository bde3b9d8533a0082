"""A stage's replicas, and the requests that wait for one of their slots."""

from collections.abc import Callable, Collection
from itertools import chain
from time import monotonic

from omnistage.placement_protocol import IDLE, ROUSE, Call
from omnistage.routing.admin.weight_sync import WeightSync
from omnistage.routing.affinity import preferred
from omnistage.routing.fair_queue import Client, FairQueue
from omnistage.routing.replica import Network, Replica, Work
from omnistage.telemetry.gauge import Gauge


class Pool:
    def __init__(self, stage: str, network: Network, on_review: Callable[[], None]) -> None:
        self.stage = stage
        self.replicas: dict[str, Replica] = {}
        self.weight_sync = WeightSync(stage, self.replicas, self._after_review)
        self.waiting = Gauge()
        self.demand = 0
        """Live requests that need this stage, whether or not its turn has come."""
        self.needed = 0
        """Requests that have ever needed it: a short one falls between two looks at `demand`."""
        self.served = 0
        """Of those, the ones that a replica has taken, or that had nothing for it."""
        self.probes = 0
        self._under_way: FairQueue[Work] = FairQueue()
        self._new: FairQueue[Work] = FairQueue()
        self._offers = 0
        self._network, self._on_review = network, on_review
        self._hold: frozenset[str] = frozenset()
        self._is_paused, self._resumed_at = False, -float("inf")

    @property
    def is_up(self) -> bool:
        return any(replica.capacity for replica in self.replicas.values())

    @property
    def has_free_slot(self) -> bool:
        return any(replica.busy < replica.capacity for replica in self.replicas.values())

    def declares(self, trait: str) -> bool | None:
        """What its engine says of itself. None if it does not, or no replica is there to ask."""
        said = [replica.state.traits.get(trait) for replica in self.replicas.values() if replica.state]
        return all(said) if any(each is not None for each in said) else None

    @property
    def seconds_since_held(self) -> float:
        """Time that requests wait for a sleep or an update does not count towards the queue's time-out."""
        return 0 if self._is_paused else monotonic() - self._resumed_at

    def hold(self, stages: frozenset[str]) -> None:
        """Only requests that have reached one of these get a slot here. With none, all do."""
        self._hold = stages
        self._note_pause()

    def set_addresses(self, ready: Collection[str]) -> None:
        for address in self.replicas.keys() - set(ready):
            self.replicas[address].retire()
        for address in ready:
            if address in self.replicas:
                self.replicas[address].listed = True
            else:
                self.replicas[address] = Replica(self._network, self, address)
        self.review()

    def rouse(self) -> None:
        """Idle stages begin to wake when a request comes, and not each when its turn does."""
        if all(replica.load and replica.load.state == IDLE for replica in self.replicas.values()):
            for replica in self.replicas.values():
                replica.link.send(Call(replica.link.next_id(), ROUSE, b"{}", 0))

    def admits(self, replica: Replica) -> bool:
        return self.weight_sync.admits(replica)

    def review(self) -> None:
        self.weight_sync.review()

    def load(self) -> dict[str, float]:
        """For `/load`. A backlog must not scale up a stage that was put to sleep, or is held."""
        waiting = 0 if self.weight_sync.asleep or self._hold else round(self.waiting.average(), 3)
        return {"waiting": waiting, "demand": self.demand, "needed": self.needed, "served": self.served}

    def has_room_for(self, client: Client, most: int) -> bool:
        """A client gets its share of a queue that others have filled, until that is twice as long."""
        if self.waiting.count < most:
            return True
        own = self._new.count_of(client) + self._under_way.count_of(client)
        clients = len(self._new.clients | self._under_way.clients | {client})
        return own * clients < most and self.waiting.count < 2 * most

    def enqueue(self, placement: Work, client: Client, priority: int, under_way: bool, first: bool) -> None:
        """A waiting request is bound to no replica, so that a new one takes over the backlog at once."""
        if not self._next() and (replica := self._replica_for(placement)):
            self._offer(placement, replica)
            return
        (self._under_way if under_way else self._new).add(placement, client, priority, first)
        self.waiting.add(1)

    def withdraw(self, placement: Work, is_served: bool = False) -> None:
        for queue in (self._under_way, self._new):
            if placement in queue:
                queue.remove(placement, is_served)
                self.waiting.add(-1)

    def dispatch(self) -> None:
        while found := self._next():
            self.withdraw(found[0], is_served=True)
            self._offer(*found)

    def probe(self) -> int:
        """Asks each replica for a sign of life."""
        self.probes += 1
        for replica in self.replicas.values():
            replica.probe()
        return self.probes

    def clear_suspects(self) -> None:
        """The request that killed their replicas has been found."""
        for placement in chain(self._under_way, self._new):
            placement.suspect = False

    def _after_review(self) -> None:
        self._on_review()
        self._note_pause()
        self.dispatch()

    def _note_pause(self) -> None:
        if self._is_paused:
            self._resumed_at = monotonic()
        self._is_paused = bool(self._hold) or self.weight_sync.is_paused

    def _next(self) -> tuple[Work, Replica] | None:
        """One that no free replica can take is passed over, and keeps its place."""
        if self.waiting.count and self.has_free_slot:
            for placement in chain(self._under_way, self._new):
                if replica := self._replica_for(placement):
                    return placement, replica
        return None

    def _offer(self, placement: Work, replica: Replica) -> None:
        self._offers += 1
        replica.last_offer = self._offers
        placement.offer_to(replica)

    def _replica_for(self, placement: Work) -> Replica | None:
        if self._hold and not placement.has_reached(self._hold):
            return None
        candidates = self.weight_sync.candidates(placement.pinned_weights)
        free = [replica for replica in candidates if replica.fits(placement)]
        if len(free) > 1:
            free = [replica for replica in free if replica is not placement.avoid]
        if len(free) <= 1:
            return free[0] if free else None
        least = min(free, key=lambda replica: (replica.busy / replica.capacity, replica.last_offer))
        return preferred(placement.affinity, free, least) if placement.affinity else least
