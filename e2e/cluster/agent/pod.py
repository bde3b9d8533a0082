"""A pod's life: its network and volumes, its containers, its status, and its removal."""

import asyncio
import logging
import shutil
from contextlib import suppress
from pathlib import Path

from e2e.cluster import network
from e2e.cluster.agent.api import Api, ApiError, Object, timestamp
from e2e.cluster.agent.container import Container
from e2e.cluster.agent.fields import unimplemented
from e2e.cluster.agent.references import ConfigError, References
from e2e.cluster.agent.volumes import Volumes

log = logging.getLogger(__name__)


class Pod:
    def __init__(self, api: Api, manifest: Object, folder: Path, image_store: Path) -> None:
        self.name: str = manifest["metadata"]["name"]
        self.namespace: str = manifest["metadata"]["namespace"]
        self.spec: Object = manifest["spec"]
        self.folder = folder
        self.image_store = image_store
        self.hostname: str = self.spec.get("hostname", self.name[:63])
        self.hosts_file = folder / "hosts"
        self.grace: float = self.spec["terminationGracePeriodSeconds"]
        self.stopping = asyncio.Event()
        self.changed = asyncio.Event()
        self.references = References(api, manifest)
        self.volumes = Volumes(self.references, folder / "volumes")
        self.network: network.PodNetwork | None = None
        policy = self.spec["restartPolicy"]
        init_policy = "Never" if policy == "Never" else "OnFailure"
        self.init_containers = [Container(self, s, init_policy) for s in self.spec.get("initContainers", [])]
        self.containers = [Container(self, spec, policy) for spec in self.spec["containers"]]
        self._api = api
        self._uid: str = manifest["metadata"]["uid"]
        self._path = f"{self.references.path('pods')}/{self.name}"
        self._start_time = timestamp()
        self._conditions: dict[str, Object] = {}
        self._warnings: list[tuple[str, str]] = []
        self._outcome: Object = {}

    def update(self, manifest: Object) -> None:
        before, after = self.references.pod["metadata"], manifest["metadata"]
        self.references.pod = manifest
        if any(before.get(field) != after.get(field) for field in ("labels", "annotations")):
            self.volumes.mark_stale()
        if "deletionTimestamp" in after:
            self.terminate(after["deletionGracePeriodSeconds"])

    def terminate(self, grace: float) -> None:
        if not self.stopping.is_set():
            self.grace = grace
            self.stopping.set()
        elif grace < self.grace:
            self.grace = grace
            for container in (*self.init_containers, *self.containers):
                asyncio.get_running_loop().call_later(grace, container.kill)

    def warn(self, reason: str, message: str) -> None:
        """Records an Event."""
        self._warnings.append((reason, message))
        self.changed.set()

    async def run(self) -> None:
        if fields := unimplemented(self.spec):
            self._fail("UnimplementedField", f"The test node agent does not implement {', '.join(fields)}.")
        else:
            try:
                await self._run_containers()
            except Exception as error:
                log.exception("Could not run %s/%s.", self.namespace, self.name)
                self._fail("NodeAgentError", f"The test node agent could not run this pod: {error!r}")
        for container in (*self.init_containers, *self.containers):
            container.kill()
        if self.network:
            await self.network.close()
        self.volumes.unmount()
        await self._publish()
        await self.stopping.wait()
        with suppress(ApiError):  # someone else has removed it
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self._uid}}
            await self._api.insist("DELETE", self._path, options)
        shutil.rmtree(self.folder, ignore_errors=True)

    async def _run_containers(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            background = [tasks.create_task(self._keep_published())]
            if await self._mount_volumes():
                background.append(tasks.create_task(self.volumes.keep_fresh()))
                cable = await self._connect()
                for container in self.init_containers:
                    await container.run(cable)
                    if not container.succeeded:
                        break
                else:
                    await asyncio.wait([tasks.create_task(each.run(cable)) for each in self.containers])
            for task in background:
                task.cancel()
        self._outcome = {"phase": "Succeeded" if all(c.succeeded for c in self.containers) else "Failed"}

    async def _mount_volumes(self) -> bool:
        """Tries until every volume has its contents, or the pod is stopped."""
        reported = ""
        while not self.stopping.is_set():
            try:
                await self.volumes.sync()
                return True
            except ConfigError as error:
                if str(error) != reported:
                    self.warn("FailedMount", reported := str(error))
            await asyncio.sleep(1)
        return False

    async def _connect(self) -> network.PodNetwork:
        self.network = await network.PodNetwork.create()
        self.references.pod_address = str(self.network.address)
        self.hosts_file.write_text(
            f"127.0.0.1 localhost\n::1 localhost\n{self.network.address} {self.hostname}\n"
        )
        return self.network

    def _fail(self, reason: str, message: str) -> None:
        self._outcome = {"phase": "Failed", "reason": reason, "message": message}
        self.warn(reason, message)

    async def _keep_published(self) -> None:
        while True:
            await self.changed.wait()
            self.changed.clear()
            await self._publish()

    async def _publish(self) -> None:
        try:
            patch = {"metadata": {"uid": self._uid}, "status": self._status()}
            await self._api.insist("PATCH", f"{self._path}/status", patch)
            while self._warnings:
                await self._api.insist(
                    "POST", self.references.path("events"), self._event(*self._warnings.pop(0))
                )
        except ApiError as error:
            log.warning("Could not report on %s/%s: %s", self.namespace, self.name, error)

    def _status(self) -> Object:
        ready = all(container.status["ready"] for container in self.containers) and not self._outcome
        for kind, holds in {
            "PodReadyToStartContainers": self.network is not None and not self._outcome,
            "Initialized": all(container.succeeded for container in self.init_containers),
            "ContainersReady": ready,
            "Ready": ready,
        }.items():
            if self._conditions.get(kind, {}).get("status") != str(holds):
                self._conditions[kind] = {
                    "type": kind,
                    "status": str(holds),
                    "lastTransitionTime": timestamp(),
                }
        status = {
            "phase": "Running" if all(container.runs for container in self.containers) else "Pending",
            "conditions": list(self._conditions.values()),
            "startTime": self._start_time,
            "hostIP": str(network.HOST),
            "hostIPs": [{"ip": str(network.HOST)}],
            "initContainerStatuses": [container.status for container in self.init_containers],
            "containerStatuses": [container.status for container in self.containers],
        }
        if address := self.references.pod_address:
            status |= {"podIP": address, "podIPs": [{"ip": address}]}
        return status | self._outcome

    def _event(self, reason: str, message: str) -> Object:
        return {
            "metadata": {"generateName": f"{self.name}-"},
            "involvedObject": {
                "kind": "Pod",
                "namespace": self.namespace,
                "name": self.name,
                "uid": self._uid,
            },
            "type": "Warning",
            "reason": reason,
            "message": message,
            "source": {"component": "node-agent", "host": self.spec["nodeName"]},
            "firstTimestamp": timestamp(),
            "lastTimestamp": timestamp(),
            "count": 1,
        }
