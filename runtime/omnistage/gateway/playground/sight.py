"""Whether a stage's model can see pictures. Every vLLM chat stage accepts them, so only a replica knows."""

from msgspec import json

from omnistage.placement_protocol import ReplicaState
from omnistage.routing.pool import Pool

_METHOD = "model_info"
_SECONDS = 5


class Sight:
    def __init__(self) -> None:
        self._asked: dict[str, ReplicaState] = {}
        self._blind: set[str] = set()

    async def is_blind(self, pool: Pool) -> bool:
        """A stage is asked again when the replica that answered changes or goes. Until then, that stands."""
        able = [(r, r.state) for r in pool.replicas.values() if r.state and _METHOD in r.state.methods]
        if able and not any(state is self._asked.get(pool.stage) for _, state in able):
            replica, state = able[0]
            reply = await replica.call(_METHOD, b"{}", _SECONDS)
            self._asked[pool.stage] = state
            if reply.error is None and isinstance(facts := json.decode(reply.result), dict):
                self._blind.discard(pool.stage)
                if facts.get("supports_vision") is False:
                    self._blind.add(pool.stage)
        return pool.stage in self._blind
