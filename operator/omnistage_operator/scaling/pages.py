"""Queue depths and conditions over plain HTTP: for Prometheus, and for KEDA's `metrics-api` scaler."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from omnistage_operator.client.work_queue import Key
from omnistage_operator.names import pipeline_label
from omnistage_operator.scaling.bounds import METRIC
from omnistage_operator.scaling.monitor import Monitor, Unknown


class LoadPages(Collector):
    def __init__(self, monitors: Mapping[Key, Monitor], leads: Callable[[], bool]) -> None:
        self._monitors, self._leads = monitors, leads
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self.routes = [
            web.get("/metrics", self._scrape),
            web.get("/load/{namespace}/{pipeline}/{stage}", self._load),
        ]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        meaning = "Requests that wait for the stage or that it computes. Absent while a ready pod is silent."
        family = GaugeMetricFamily(METRIC, meaning, labels=["namespace", "pipeline", "stage"])
        for (namespace, pipeline), monitor in self._monitors.items():
            for stage in monitor.loads:
                with suppress(Unknown):
                    family.add_metric([namespace, pipeline_label(pipeline), stage], monitor.depth(stage))
        yield family
        yield from self._health()

    def _health(self) -> Iterator[GaugeMetricFamily]:
        yield GaugeMetricFamily("omnistage_operator_leader", "0 while it stands by.", int(self._leads()))
        names = ["namespace", "pipeline"]
        conditions = GaugeMetricFamily(
            "omnistage_pipeline_condition", "1 if it is true.", labels=[*names, "type", "reason"]
        )
        gateways = GaugeMetricFamily(
            "omnistage_gateways_ready", "Absent for a pipeline that wants none.", labels=names
        )
        for (namespace, pipeline), monitor in self._monitors.items():
            labels = [namespace, pipeline_label(pipeline)]
            for each in monitor.status.get("conditions", ()):
                conditions.add_metric([*labels, each["type"], each["reason"]], int(each["status"] == "True"))
            if (row := monitor.status.get("gateway")) and row["replicas"]:
                gateways.add_metric(labels, row["readyReplicas"])
        yield from (conditions, gateways)

    async def _scrape(self, request: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(self._registry), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    async def _load(self, request: web.Request) -> web.Response:
        namespace, pipeline, stage = (request.match_info[part] for part in ("namespace", "pipeline", "stage"))
        if not (monitor := self._monitors.get((namespace, pipeline))):
            return web.json_response({"error": "no such pipeline"}, status=404)
        try:
            depth = monitor.depth(stage)
        except Unknown as error:
            return web.json_response({"error": str(error)}, status=503)
        return web.json_response(
            {"queueDepth": round(depth, 3), "wanted": int(monitor.wanted.get(stage, True))}
        )
