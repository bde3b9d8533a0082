"""Decides which pipelines an event concerns, and runs their passes."""

import asyncio
from collections.abc import Iterator

from omnistage_operator.api import Api
from omnistage_operator.images import Images
from omnistage_operator.kinds import CONFIG_MAP, PIPELINE, Kind, Object
from omnistage_operator.names import PIPELINE_ANNOTATION
from omnistage_operator.reconcile import Reconciler
from omnistage_operator.work_queue import Key, WorkQueue

_WORKERS = 4


class Controller:
    def __init__(self, api: Api, images: Images) -> None:
        self._api, self._images = api, images
        self._reconcilers: dict[Key, Reconciler] = {}
        self.queue = WorkQueue(self._reconcile, _WORKERS)

    def notice(self, kind: Kind, metadata: Object) -> None:
        for name in self._pipelines_behind(kind, metadata):
            self.queue.touch((metadata["namespace"], name))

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
        if kind == CONFIG_MAP:
            for (namespace, name), reconciler in self._reconcilers.items():
                if namespace == metadata["namespace"] and metadata["name"] in reconciler.code_names:
                    yield name

    async def _reconcile(self, key: Key) -> float | None:
        if key not in self._reconcilers:
            self._reconcilers[key] = Reconciler(self._api, self._images, *key)
        delay = await asyncio.to_thread(self._reconcilers[key].run)
        if delay is None:
            del self._reconcilers[key]
        return delay
