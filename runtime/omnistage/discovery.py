"""Finds a router's workers: in the EndpointSlices of the stages' Services, or from `omnistage up`."""

import asyncio
import logging
import os
import random
import ssl
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import aiohttp
from msgspec import json

from omnistage.lifetime import Lifetime
from omnistage.routing.router import Router
from omnistage.spec.base import STAGE_LABEL
from omnistage.spec.configs import STREAM_PORT_NAME
from omnistage.transport.addresses import join_address

logger = logging.getLogger(__name__)

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_WATCH_SECONDS = 240

Endpoints = dict[str, set[str]]


class NotInCluster(Exception):
    pass


class Discovery:
    def __init__(self, router: Router, selector: str | None) -> None:
        """Without a `selector`, `omnistage up` says where the workers are."""
        self._router = router
        self._watch = SliceWatch(selector, router.set_endpoints) if selector else None
        self._expected: dict[str, int] | None = None

    @property
    def in_cluster(self) -> bool:
        return self._watch is not None

    def start(self, lifetime: Lifetime) -> "asyncio.Future[None]":
        """Cancel the result to stop. If it ends by itself, no new replica would ever be seen."""
        if self._watch:
            return asyncio.create_task(self._watch.run())
        lifetime.follow(self._on_event)
        return self._router.loop.create_future()

    def unready(self) -> str | None:
        """What a gateway still waits for."""
        if self._watch:
            return None if self._watch.synced else "waiting for the API server"
        if self._expected is None:
            return "starting"
        missing = [
            stage
            for stage, pool in self._router.pools.items()
            if sum(replica.load is not None for replica in pool.replicas.values())
            < self._expected.get(stage, 0)
        ]
        return f"waiting for {', '.join(missing)}" if missing else None

    def _on_event(self, event: dict[str, Any]) -> None:
        self._expected = event["replicas"]
        self._router.set_endpoints(event["endpoints"])


def ready_endpoints(slices: Iterable[dict[str, Any]]) -> Endpoints:
    """A pod can be in two slices, for a moment or for two IP versions, and counts once."""
    pods: dict[tuple[str, str], str] = {}
    for slice_ in sorted(slices, key=lambda slice_: slice_["addressType"]):
        stage = slice_["metadata"].get("labels", {}).get(STAGE_LABEL)
        port = next(
            (p.get("port") for p in slice_.get("ports") or [] if p.get("name") == STREAM_PORT_NAME), None
        )
        if not stage or not port:
            continue
        for endpoint in slice_.get("endpoints") or []:
            conditions, host = endpoint.get("conditions", {}), endpoint["addresses"][0]
            if conditions.get("ready") is not False and not conditions.get("terminating"):
                pod = endpoint.get("targetRef", {}).get("uid", host)
                pods.setdefault((stage, pod), join_address(host, port))
    found: Endpoints = {}
    for (stage, _), address in pods.items():
        found.setdefault(stage, set()).add(address)
    return found


class SliceWatch:
    """While the API server is away, the gateway goes on with the workers that it knows."""

    def __init__(self, selector: str, on_change: Callable[[Endpoints], None]) -> None:
        try:
            server = join_address(
                os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
            )
            namespace = (SERVICE_ACCOUNT / "namespace").read_text().strip()
        except (KeyError, OSError):
            raise NotInCluster(
                "this is no pod with a service account; outside a cluster, use `omnistage up`"
            ) from None
        self.synced = False
        self._url = f"https://{server}/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
        self._selector, self._on_change = selector, on_change

    async def run(self) -> None:
        trust = ssl.create_default_context(cafile=SERVICE_ACCOUNT / "ca.crt")
        limits = aiohttp.ClientTimeout(total=_WATCH_SECONDS + 15, connect=5)
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=trust),
            timeout=limits,
            raise_for_status=True,
            read_bufsize=4 << 20,
        ) as session:
            while True:
                try:
                    await self._follow(session)
                except (aiohttp.ClientError, OSError, ValueError) as error:
                    logger.warning(
                        "cannot watch EndpointSlices, and will try again: %s", error or "timed out"
                    )
                    await asyncio.sleep(1)
                await asyncio.sleep(random.uniform(0.1, 1))

    async def _follow(self, session: aiohttp.ClientSession) -> None:
        token = await asyncio.to_thread((SERVICE_ACCOUNT / "token").read_text)  # it is rotated
        headers, query = {"Authorization": f"Bearer {token.strip()}"}, {"labelSelector": self._selector}
        async with asyncio.timeout(30), session.get(self._url, params=query, headers=headers) as response:
            listing = json.decode(await response.read())
        slices = {item["metadata"]["name"]: item for item in listing["items"]}
        self._on_change(ready_endpoints(slices.values()))
        self.synced = True
        version = listing["metadata"]["resourceVersion"]
        query |= {"watch": "1", "resourceVersion": version, "timeoutSeconds": str(_WATCH_SECONDS)}
        async with session.get(self._url, params=query, headers=headers) as response:
            async for line in response.content:
                change = json.decode(line)
                if change["type"] == "ERROR":
                    return  # the version has expired: list again
                name = change["object"]["metadata"]["name"]
                if change["type"] == "DELETED":
                    slices.pop(name, None)
                else:
                    slices[name] = change["object"]
                self._on_change(ready_endpoints(slices.values()))
