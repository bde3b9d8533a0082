"""Whether a Deployment with `minReplicas: 0` should run. It goes by demand, so all stages wake at once."""

from collections.abc import Mapping

from omnistage_operator.scaling.depth import Load
from omnistage_operator.scaling.fleet import Workload


class Idleness:
    """Of one Deployment. It starts afresh with the operator, which errs on the side of running."""

    def __init__(self, now: float) -> None:
        self._quiet_since = now
        self._needed: list[dict[str, int]] = []

    def is_wanted(self, workload: Workload, loads: Mapping[str, Load], now: float) -> bool:
        assert workload.bounds
        own = [loads[stage] for stage in workload.stages]
        asked = own + [loads[stage] for stage in workload.bounds.conductors if stage in loads]
        has_demand = any(load.demand for load in asked)
        needed, self._needed = self._needed, [load.needed for load in asked]
        is_in_doubt = workload.is_rolling or any(load.unknown or not load.ready for load in own)
        if has_demand or is_in_doubt or needed != self._needed or any(load.depth for load in own):
            self._quiet_since = now
        return now - self._quiet_since < workload.bounds.idle if workload.replicas else has_demand
