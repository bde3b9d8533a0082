"""A worker's life: load, serve, drain, close."""

import asyncio
import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any

from omnistage.discovery import Discovery
from omnistage.engines.torch_arrays import TorchArrays, open_device
from omnistage.lifetime import Lifetime
from omnistage.routing.router import Bounds, Router
from omnistage.spec.configs import WorkerConfig
from omnistage.spec.fields.gateway import GatewaySettings
from omnistage.transport.credentials import Credentials
from omnistage.transport.devices import Device
from omnistage.transport.dialer import Dialer
from omnistage.transport.listener import Listener
from omnistage.worker.calls import callees_of
from omnistage.worker.compute_load import ComputeLoad
from omnistage.worker.group import GroupLeader
from omnistage.worker.loading import Loading
from omnistage.worker.metrics import exposition
from omnistage.worker.probes import serve_probes
from omnistage.worker.service import Service
from omnistage.worker.threads import in_thread

logger = logging.getLogger(__name__)


class Worker:
    def __init__(
        self,
        config: WorkerConfig,
        code: Path | None,
        credentials: Credentials,
        selector: str | None = None,
        group: GroupLeader | None = None,
    ) -> None:
        """`selector` finds the stages that it calls or conducts. Without one, `omnistage up` tells it."""
        self._config, self._code, self._credentials = config, code, credentials
        self._stage = config.stage
        self._compute_load = ComputeLoad()
        self._loading, self._group = Loading(config, code), group
        self._device: Device | None = None
        self._service: Service | None = None
        self._dialer = Dialer(credentials, self._stage.name)
        self._callees = callees_of(config)
        names, bounds = [node.name for node in self._callees], Bounds.of(config.queueing or GatewaySettings())
        self._router = Router(names, self._dialer.dial, bounds, is_gateway=False) if names else None
        self._discovery = Discovery(self._router, selector) if self._router else None

    async def run(self, lifetime: Lifetime, host: str, http_port: int, stream_port: int) -> None:
        """Raises what kept the engine from loading, or from going on."""
        pages: dict[str, Callable[[], tuple[int, dict[str, Any] | bytes]]] = {
            "/healthz": self._health,
            "/readyz": self._readiness,
            "/load": self._load,
            "/metrics": lambda: (200, exposition(self._load()[1])),
        }
        ports = {"httpPort": serve_probes(host, http_port, pages)}

        def report() -> None:
            lifetime.report(self._status() | ports | {"files": _imported_from(self._code, len(sys.modules))})
            if self._group:
                self._group.tell(self._status()["state"])

        ticking = asyncio.create_task(self._tick(report))
        discovering = self._discovery.start(lifetime) if self._discovery else asyncio.Future[None]()
        try:
            if not await lifetime.unless_stopped(self._set_up()):
                return
            assert self._loading.engine
            with ExitStack() as sockets:
                service = Service(
                    self._stage,
                    self._loading.engine,
                    self._dialer.dial,
                    compute_load=self._compute_load,
                    foreign=TorchArrays(),
                    device=self._device,
                    router=self._router,
                    callees=self._callees,
                )
                listener = Listener(
                    self._credentials, self._stage.name, self._config.revision, service.new_link
                )
                sockets.callback(listener.close)
                ports["streamPort"] = listener.bind(host, stream_port)
                self._compute_load.tick()
                self._service = service
                logger.info("stage %r is ready for %d requests at once", self._stage.name, service.capacity)
                report()
                await self._serve(service, lifetime, discovering)
        finally:
            ticking.cancel()
            if self._group:
                self._group.tell("closing")
            discovering.cancel()
            if self._router:
                self._router.close()
            self._dialer.close()
            await self._loading.close()

    async def _set_up(self) -> None:
        engine = await self._loading.set_up(await self._group.gather() if self._group else None)
        await self._loading.keep_compiled()
        if (wanted := engine.tensor_device) is not None:
            self._device = await in_thread(lambda: open_device(wanted))

    async def _serve(self, service: Service, lifetime: Lifetime, discovering: asyncio.Future[None]) -> None:
        async def until_drained() -> None:
            await lifetime.stopping.wait()
            if self._group:
                self._group.tell("draining")
            if not await lifetime.drain(service.drain(), self._stage.drain_seconds):
                logger.warning("stopping with %d requests unfinished", len(service.jobs))

        drained = asyncio.create_task(until_drained())
        if seconds := self._config.sleep_after_seconds:
            idling = asyncio.create_task(service.idle_sleep.run(seconds))
            drained.add_done_callback(lambda _: idling.cancel())
        endings: list[asyncio.Future[Any]] = [drained, service.broken, discovering]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        drained.cancel()
        if discovering.done():
            discovering.result()
        if service.broken.done():
            raise service.broken.result()

    async def _tick(self, report: Callable[[], None]) -> None:
        while True:
            self._compute_load.tick()
            report()
            if self._service:
                await self._service.engine_survived()
            await asyncio.sleep(1)

    def _status(self) -> dict[str, Any]:
        if self._service is None:
            return {
                "state": "loading",
                "activity": self._loading.activity or (self._group.activity if self._group else ""),
            }
        if self._compute_load.seconds_stuck() > self._stage.stuck_seconds:
            return {"state": "stuck", "activity": f"no progress for over {self._stage.stuck_seconds} s"}
        return {"state": "draining" if self._service.draining else "ready"}

    def _health(self) -> tuple[int, dict[str, Any]]:
        status = self._status()
        return 503 if status["state"] == "stuck" else 200, status

    def _readiness(self) -> tuple[int, dict[str, Any]]:
        status = self._status()
        return 200 if status["state"] == "ready" else 503, status

    def _load(self) -> tuple[int, dict[str, Any]]:
        service = self._service
        resting = sum(job.is_resting_session for job in list(service.jobs.values())) if service else 0
        load = self._status() | {
            "stage": self._stage.name,
            "computing": round(self._compute_load.computing.average() + resting, 3),
            "capacity": service.steady_capacity if service else 0,
            "busy": service.busy if service else 0,
            "streams": len(service.jobs) if service else 0,
            "heldBytes": service.held_bytes if service else 0,
        }
        if service and load["state"] == "ready" and (service.changes.asleep or service.idle_sleep.asleep):
            load["state"] = "sleeping"
        if self._router:
            load["stages"] = self._router.load()
        return 200, load


@lru_cache(1)
def _imported_from(folder: Path | None, modules: int) -> list[str]:
    """For `omnistage up --reload`, without installed packages. The count says when to look again."""
    if folder is None or str(folder) not in sys.path:
        return []
    files = (
        str(vars(each).get("__file__")) for each in list(sys.modules.values()) if type(each) is type(sys)
    )
    return [file for file in files if file.startswith(f"{folder}{os.sep}") and "site-packages" not in file]
