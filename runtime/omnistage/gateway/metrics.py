"""What /metrics reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from omnistage.routing.router import Router

_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    def __init__(self, router: Router) -> None:
        self._router = router
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "omnistage_requests",
            "API requests, by the status that they ended with; 499 is a client that hung up.",
            ["route", "status"],
            registry=registry,
        )
        self.seconds = Histogram(
            "omnistage_request_seconds",
            "How long API requests took.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        router = self._router
        yield GaugeMetricFamily("omnistage_requests_active", "Requests in the graph.", len(router.runs))
        yield GaugeMetricFamily("omnistage_gateway_held_bytes", "Inputs and answers held.", router.held_bytes)
        waiting = GaugeMetricFamily(
            "omnistage_stage_waiting", "Requests waiting for a slot.", labels=["stage"]
        )
        replicas = GaugeMetricFamily("omnistage_stage_replicas", "Replicas that take work.", labels=["stage"])
        for stage, pool in router.pools.items():
            waiting.add_metric([stage], pool.waiting.count)
            replicas.add_metric([stage], sum(replica.capacity > 0 for replica in pool.replicas.values()))
        yield from (waiting, replicas)
