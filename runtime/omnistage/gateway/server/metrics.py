"""What a gateway tells of its requests: metrics, a trace and a line in the log."""

import logging
from collections.abc import Iterator
from time import monotonic

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from omnistage.gateway.pipeline import REQUEST_ID, Pipeline, new_id
from omnistage.gateway.server.keys import KEY, Key
from omnistage.gateway.server.replies import FAILURE, usage_of
from omnistage.routing.run import Run
from omnistage.spec.base import GATEWAY
from omnistage.spec.configs import is_api
from omnistage.telemetry import tracing
from omnistage.telemetry.buckets import SECONDS
from omnistage.telemetry.logs import ACCESS_LOGGER, request_id

disable_created_metrics()  # type: ignore[no-untyped-call]
access = logging.getLogger(ACCESS_LOGGER)
_HUNG_UP = 499


class Metrics(Collector):
    def __init__(self, pipeline: Pipeline) -> None:
        self._router = router = pipeline.router
        self.registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"omnistage_{name}", text, labels, registry=registry)

        def seconds(name: str, text: str, *labels: str) -> Histogram:
            return Histogram(f"omnistage_{name}_seconds", text, labels, buckets=SECONDS, registry=registry)

        self.requests = counter("requests", "API requests; status 499 is a hang-up.", "route", "status")
        self.seconds = seconds("request", "How long API requests took.", "route")
        self._first_audio = seconds("first_audio", "From placing a streamed request to its first audio.")
        self._wait = seconds("stage_wait", "From a stage's turn to a replica's taking the request.", "stage")
        self._first = seconds("stage_first_chunk", "From taking a request to the first chunk.", "stage")
        self._run = seconds("stage_run", "From taking a request to the stream's end.", "stage")
        self._compute = counter("stage_compute_seconds", "Time that a stage says it computed.", "stage")
        self._work = counter("stage_work_seconds", "Compute time over slots, also of called stages.", "stage")
        self._runs = counter("runs", "Requests and realtime turns that have been through the graph.")
        self._failovers = counter("failovers", "Requests moved off a lost replica.", "stage")
        self._errors = counter("stage_errors", "Requests that a stage failed or refused.", "stage", "status")
        self._bytes = counter("edge_bytes", "Bytes read from a stage or from the request.", "source", "stage")
        self._key_requests = counter("key_requests", "API requests, by their key's name.", "key", "status")
        self._key_tokens = counter("key_tokens", "Of answers that ended, by their key's name.", "key", "type")
        for stage in router.pools:  # at zero from the start, or `rate` would miss the first
            self._failovers.labels(stage)
            self._errors.labels(stage, 429)
        pipeline.observers.append(self._observe)
        ProcessCollector(registry=registry)
        registry.register(self)

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """The outermost one: it gives the request its id."""
        request[REQUEST_ID] = id_ = new_id()
        resource = request.match_info.route.resource
        if resource is None or not (is_api(route := resource.canonical) or route.startswith("/control/")):
            return await handler(request)
        status, started, token = _HUNG_UP, monotonic(), request_id.set(id_)
        with tracing.span(f"{request.method} {route}", id_, request.headers) as span:
            try:
                response = await handler(request)
                status = request[FAILURE].status if FAILURE in request else response.status
                return response
            finally:
                seconds = monotonic() - started
                self.requests.labels(route, status).inc()
                self.seconds.labels(route).observe(seconds)
                self.count_for(request.get(KEY), status)
                failure = request.get(FAILURE)
                if failure and failure.code == "queue_full":  # it never became a run
                    self._errors.labels(failure.stage, failure.status).inc()
                if span:
                    span.set_attributes({"http.route": route, "http.response.status_code": status})
                if status >= 500:
                    tracing.mark_failed(span, str(status))
                if access.isEnabledFor(level := logging.WARNING if status >= 500 else logging.INFO):
                    stage = failure.stage if failure else None
                    fields = {"route": route, "status": status, "seconds": round(seconds, 4), "stage": stage}
                    access.log(level, "%s %s %d", request.method, route, status, extra={"fields": fields})
                request_id.reset(token)

    def count_for(self, key: Key | None, status: int) -> None:
        if key and key.client.name:
            self._key_requests.labels(key.client.name, status).inc()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        router = self._router
        yield GaugeMetricFamily("omnistage_requests_active", "Requests in the graph.", len(router.runs))
        yield GaugeMetricFamily("omnistage_gateway_held_bytes", "Of the memory budget.", router.held_bytes)
        waiting = GaugeMetricFamily(
            "omnistage_stage_waiting", "Requests waiting for a slot.", labels=["stage"]
        )
        replicas = GaugeMetricFamily("omnistage_stage_replicas", "Replicas that take work.", labels=["stage"])
        for stage, pool in router.pools.items():
            waiting.add_metric([stage], pool.waiting.count)
            replicas.add_metric([stage], sum(replica.capacity > 0 for replica in pool.replicas.values()))
        yield from (waiting, replicas)

    def _observe(self, run: Run) -> None:
        now = monotonic()
        self._runs.inc()
        for stage, placement in run.placements.items():
            times = placement.times
            if times.queued:
                self._wait.labels(stage).observe((times.accepted or now) - times.queued)
            if times.accepted and times.first_chunk:
                self._first.labels(stage).observe(times.first_chunk - times.accepted)
            if times.accepted and (times.ended or run.answer.complete):
                self._run.labels(stage).observe((times.ended or now) - times.accepted)
            if placement.retried:
                self._failovers.labels(stage).inc()
            if reader := placement.history.reader:
                self._bytes.labels(stage, GATEWAY).inc(reader.received)
            if end := placement.end or (reader and reader.end):
                self._compute.labels(stage).inc(sum(stop - start for start, stop in end.computing))
                for worked, seconds in end.work.items():
                    self._work.labels(worked).inc(seconds)
        if name := run.spec.client.name:
            usage = usage_of(run.answer.end)
            for type_ in ("prompt", "completion"):
                self._key_tokens.labels(name, type_).inc(usage[f"{type_}_tokens"])
        speaker = run.answer.outputs.get("audio")
        if speaker and run.spec.streamed and (at := speaker.times.first_audio):
            self._first_audio.observe(at - run.started)
        if run.failure and run.failure.stage:
            self._errors.labels(run.failure.stage, run.failure.status).inc()


METRICS = web.AppKey("metrics", Metrics)
