"""When GPUs should move between the stages of a `gpuBudget`, and which stage limits the pipeline. No I/O."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import ceil

from omnistage.spec.base import GATEWAY
from omnistage.spec.gpu_budget import Claim, split, throughput, why_no_more
from omnistage_operator.observed import Limit
from omnistage_operator.scaling.bounds import UTILISATION, Bounds, Share
from omnistage_operator.scaling.depth import Load
from omnistage_operator.scaling.fleet import Workload
from omnistage_operator.scaling.work import Meter, Reading

WINDOW_SECONDS = 15
_LONGEST_HOLD = 3600
_LEAST_GAIN = 1.05


class Balancer:
    """Of one pipeline. The shares are also on its Deployments, so a new operator goes on from those."""

    def __init__(self) -> None:
        self.shares: dict[str, int] = {}
        """Empty until it has moved any."""
        self.limit: Limit | None = None
        self._window: list[Mapping[str, Load]] = []
        self._began = 0.0
        self._counts: object = None
        self._meters: defaultdict[str, Meter] = defaultdict(Meter)
        self._best: deque[tuple[float, dict[str, int]]] = deque(maxlen=_LONGEST_HOLD // WINDOW_SECONDS + 2)
        """The best split of each recent window."""

    def observe(self, workloads: Sequence[Workload], loads: Mapping[str, Load], now: float) -> None:
        workloads = [each for each in workloads if each.name != GATEWAY]
        shares = {each.name: each.share for each in workloads if each.share}
        stages = [stage for each in workloads for stage in each.stages]
        if not shares:
            self.shares = {}
            self._best.clear()
        if not shares or not all(_is_measurable(loads[stage]) for stage in stages):
            self._window, self.limit = [], None
            return
        counts = stages, [loads[name].ready for name in shares]
        if counts != self._counts or not self._window:
            self._window, self._began, self._counts = [], now, counts
        self._window.append(loads)
        if (seconds := now - self._began) >= WINDOW_SECONDS:
            readings = {s: Reading.of([each[s] for each in self._window], seconds) for s in stages}
            self._window, self._began = [loads], now
            self._judge(workloads, shares, readings, now)

    def _judge(
        self,
        workloads: Sequence[Workload],
        shares: Mapping[str, Share],
        readings: Mapping[str, Reading],
        now: float,
    ) -> None:
        hosts = {stage: each for each in workloads for stage in each.stages}
        wanted = {stage: _replicas_wanted(stage, hosts[stage], readings[stage]) for stage in hosts}
        tightest = max(hosts, key=lambda stage: wanted[stage] / max(1, readings[stage].ready))
        work = dict.fromkeys(shares, 0.0)
        for stage, host in hosts.items():
            if share := host.share:
                is_full = stage == tightest and _is_full(readings[stage], wanted[stage], share)
                memory = max(10 * WINDOW_SECONDS, 6 * share.hold)
                own = self._meters[stage].work(readings[stage], is_full, now, memory)
                work[host.name] = max(work[host.name], own)
        claims = [_claim(each.name, each.bounds) for each in workloads if each.bounds and each.share]
        total = min(share.total for share in shares.values())
        current = {name: share.replicas for name, share in shares.items()}
        best = split(total, claims, work)
        if not self._best:  # nothing is known of what came before
            self._best.append((now, current))
        if any(work.values()):
            self._best.append((now, best))
        kept = [replace(claim, least=self._keeps(claim, hosts[claim.stage], now)) for claim in claims]
        allowed, enough = split(total, kept, work), _LEAST_GAIN * throughput(current, work)
        is_held_back = any(host.share and wanted[s] > host.share.replicas for s, host in hosts.items())
        if is_held_back and throughput(allowed, work) > enough:
            self.shares = current = allowed
        if wanted[tightest] <= readings[tightest].ready:
            self.limit = None
        else:
            host, is_due = hosts[tightest], throughput(best, work) > _LEAST_GAIN * throughput(current, work)
            gains = is_due and best.get(host.name, 0) > current.get(host.name, 0)
            self.limit = Limit(tightest, _why(host, readings[tightest], current.get(host.name, 0), gains))

    def _keeps(self, claim: Claim, workload: Workload, now: float) -> int:
        """Of the replicas that run: half, and all that a recent best split gave it. As an HPA scales down."""
        assert workload.share
        recent = (best.get(claim.stage, 0) for at, best in self._best if now - at <= workload.share.hold)
        running = min(workload.replicas, workload.share.replicas)
        return max(claim.least, min(running, max(ceil(running / 2), max(recent, default=0))))


def _is_measurable(load: Load) -> bool:
    return not load.unknown and (load.ready > load.sleeping or not load.demand)


def _replicas_wanted(stage: str, host: Workload, reading: Reading) -> float:
    """By its HPA. Where there is none, for no request to wait."""
    target = (host.bounds and host.bounds.targets.get(stage)) or reading.capacity
    return reading.depth / target if target else 0


def _is_full(reading: Reading, wanted: float, share: Share) -> bool:
    """An engine can be at its limit with slots to spare. A target depth is taken to be most of that limit."""
    is_over = reading.depth > reading.ready * reading.capacity or UTILISATION * wanted > reading.ready
    return is_over and reading.ready >= share.ceiling


def _claim(stage: str, bounds: Bounds) -> Claim:
    return Claim(stage, bounds.share.gpus if bounds.share else 0, max(1, bounds.least), bounds.most)


def _why(host: Workload, reading: Reading, share: int, is_to_gain: bool) -> str:
    if not (bounds := host.bounds):
        return f"its `replicas` are fixed at {host.replicas}"
    if reading.ready < bounds.ceiling:
        return "it has fewer ready replicas than it may have"
    if bounds.ceiling < share:
        return f"it may grow to {share} replicas once other pods have left their GPUs"
    if is_to_gain:
        return "it gets more GPUs if this lasts for the `scaleDown` window of the stage that has them"
    return why_no_more(_claim(host.name, bounds), bounds.ceiling)
