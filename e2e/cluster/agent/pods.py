"""Runs each Pod that the scheduler has bound to a node."""

import asyncio
from pathlib import Path

from e2e.cluster.agent.api import Api
from e2e.cluster.agent.pod import Pod


class Pods:
    def __init__(self, api: Api, folder: Path, image_store: Path) -> None:
        self._api = api
        self._folder = folder
        self._image_store = image_store
        self._pods: dict[str, Pod] = {}

    def find(self, namespace: str, name: str) -> Pod | None:
        return next((p for p in self._pods.values() if (p.namespace, p.name) == (namespace, name)), None)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_volume_sources("configmaps"))
            tasks.create_task(self._follow_volume_sources("secrets"))
            async for item, exists in self._api.follow("/api/v1/pods"):
                uid = item["metadata"]["uid"]
                if not exists:
                    if pod := self._pods.pop(uid, None):
                        pod.terminate(grace=0)
                elif item["spec"].get("nodeName"):
                    if uid not in self._pods:
                        self._pods[uid] = Pod(self._api, item, self._folder / uid, self._image_store)
                        tasks.create_task(self._pods[uid].run())
                    self._pods[uid].update(item)

    async def _follow_volume_sources(self, plural: str) -> None:
        async for item, _ in self._api.follow(f"/api/v1/{plural}"):
            for pod in self._pods.values():
                if pod.namespace == item["metadata"]["namespace"]:
                    pod.volumes.mark_stale()
