"""Makes every Node object a ready node, whoever created it."""

import asyncio
import logging
from datetime import UTC, datetime

from e2e.cluster import network
from e2e.cluster.agent.api import Api, ApiError, Object, timestamp

log = logging.getLogger(__name__)

KUBELET_PORT = 10250

_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"


def node(name: str, gpus: int = 0, resource: str = "nvidia.com/gpu") -> Object:
    """A Node with room for any pod of ours. With GPUs, it is labelled and tainted as clouds do."""
    labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}
    capacity = {"cpu": "64", "memory": "512Gi", "ephemeral-storage": "1Ti", "pods": "500"}
    taints = []
    if gpus:
        labels |= {"nvidia.com/gpu.present": "true", "nvidia.com/gpu.product": "Pretend-GPU"}
        capacity[resource] = str(gpus)
        taints.append({"key": resource, "value": "present", "effect": "NoSchedule"})
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": {"taints": taints},
        "status": {"capacity": capacity, "allocatable": capacity},
    }


class Nodes:
    def __init__(self, api: Api) -> None:
        self._api = api

    async def register_defaults(self) -> None:
        for manifest in (node("cpu-0"), node("cpu-1"), node("gpu-0", gpus=2), node("gpu-1", gpus=2)):
            await self._api.insist("POST", "/api/v1/nodes", manifest)

    async def run(self) -> None:
        heartbeats: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            async for item, exists in self._api.follow("/api/v1/nodes"):
                uid = item["metadata"]["uid"]
                if exists and uid not in heartbeats:
                    heartbeats[uid] = tasks.create_task(self._beat(item["metadata"]["name"]))
                elif not exists and uid in heartbeats:
                    heartbeats.pop(uid).cancel()

    async def _beat(self, name: str) -> None:
        while True:
            try:
                await self._report_ready(name)
                await self._renew_lease(name)
            except ApiError as error:
                log.warning("Node %s missed a heartbeat: %s", name, error)
            await asyncio.sleep(10)

    async def _report_ready(self, name: str) -> None:
        path = f"/api/v1/nodes/{name}/status"
        conditions = (await self._api.request("GET", path))["status"].get("conditions", [])
        if any(entry["type"] == "Ready" and entry["status"] == "True" for entry in conditions):
            return
        times = {"lastHeartbeatTime": timestamp(), "lastTransitionTime": timestamp()}
        status = {
            "conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady", **times}],
            "addresses": [{"type": "InternalIP", "address": str(network.HOST)}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": KUBELET_PORT}},
        }
        await self._api.request("PATCH", path, {"status": status})

    async def _renew_lease(self, name: str) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        lease = {
            "metadata": {"name": name},
            "spec": {"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": now},
        }
        try:
            await self._api.request("PATCH", f"{_LEASES}/{name}", lease)
        except ApiError as error:
            if error.status != 404:
                raise
            await self._api.request("POST", _LEASES, lease)
