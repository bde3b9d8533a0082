"""Decides which pipelines an event concerns, and runs their passes."""

import asyncio
from collections.abc import Iterator

import aiohttp

from omnistage_operator.client.api import Api
from omnistage_operator.client.kinds import AUTOSCALER, CONFIG_MAP, LIMIT_RANGE, PIPELINE, Kind, Object
from omnistage_operator.client.work_queue import Key, WorkQueue
from omnistage_operator.images import Images
from omnistage_operator.names import PIPELINE_ANNOTATION
from omnistage_operator.reconcile import Reconciler
from omnistage_operator.scaling.monitor import Monitor
from omnistage_operator.scaling.provider import Providers

_WORKERS = 4


class Controller:
    def __init__(
        self,
        api: Api,
        images: Images,
        providers: Providers,
        monitors: dict[Key, Monitor],
        session: aiohttp.ClientSession,
    ) -> None:
        """It keeps a monitor for each pipeline in `monitors`."""
        self._api, self._images, self._providers = api, images, providers
        self._monitors, self._session = monitors, session
        self._reconcilers: dict[Key, Reconciler] = {}
        self._autoscalers: dict[str, object] = {}
        self.queue = WorkQueue(self._reconcile, _WORKERS)

    def notice(self, kind: Kind, obj: Object, is_gone: bool) -> None:
        if kind == AUTOSCALER and not self._is_news(obj, is_gone):
            return
        for name in self._pipelines_behind(kind, obj["metadata"]):
            reconciler = self._reconcilers.get(key := (obj["metadata"]["namespace"], name))
            if not reconciler or reconciler.notice(kind, obj, is_gone):
                self.queue.touch(key)

    def notice_all(self) -> None:
        for key in self._reconcilers:
            self.queue.touch(key)

    async def close(self) -> None:
        await self.queue.close()
        for monitor in self._monitors.values():
            monitor.close()

    def _is_news(self, autoscaler: Object, is_gone: bool) -> bool:
        """Under load an HPA's status changes with each reading, which is no reason for a pass."""
        metadata, conditions = autoscaler["metadata"], autoscaler.get("status", {}).get("conditions", [])
        active = [condition["reason"] for condition in conditions if condition["type"] == "ScalingActive"]
        summary = [autoscaler["spec"], metadata.get("labels"), active]
        before = self._autoscalers.pop(metadata["uid"], None)
        if not is_gone:
            self._autoscalers[metadata["uid"]] = summary
        if is_gone or before is None:
            self._providers.check_soon()
        return is_gone or summary != before

    def _pipelines_behind(self, kind: Kind, metadata: Object) -> Iterator[str]:
        if kind == PIPELINE:
            yield metadata["name"]
        yield from (
            ref["name"] for ref in metadata.get("ownerReferences", []) if ref["kind"] == PIPELINE.name
        )
        # Anyone can annotate a pod with anything, so this wakes only a pipeline that is known.
        annotated = metadata.get("annotations", {}).get(PIPELINE_ANNOTATION)
        if (metadata["namespace"], annotated) in self._reconcilers:
            yield annotated
        if kind == LIMIT_RANGE:
            yield from (name for namespace, name in self._reconcilers if namespace == metadata["namespace"])
        if kind == CONFIG_MAP:
            for (namespace, name), reconciler in self._reconcilers.items():
                if namespace == metadata["namespace"] and metadata["name"] in reconciler.code_names:
                    yield name

    async def _reconcile(self, key: Key) -> float | None:
        if key not in self._reconcilers:
            self._reconcilers[key] = Reconciler(self._api, self._images, *key)
            self._monitors[key] = Monitor(
                self._api, self._session, lambda: self._providers.installation, lambda: self.queue.touch(key)
            )
        reconciler, monitor = self._reconcilers[key], self._monitors[key]
        try:
            delay = await asyncio.to_thread(reconciler.run, self._providers.installation, monitor.reports)
        finally:
            monitor.follow(reconciler.fleet)
            monitor.status = reconciler.status
        if delay is None:
            del self._reconcilers[key]
            self._monitors.pop(key).close()
        return delay
