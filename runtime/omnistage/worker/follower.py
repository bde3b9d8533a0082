"""A follower's life. It runs some of its replica's ranks, takes no request, and is in its leader's state."""

import asyncio
import logging
from pathlib import Path
from typing import Any

from omnistage.engines.context import Node
from omnistage.lifetime import Lifetime
from omnistage.spec.configs import WorkerConfig
from omnistage.spec.exits import GroupBroken
from omnistage.worker.group import GroupFollower
from omnistage.worker.loading import Loading
from omnistage.worker.probes import serve_probes
from omnistage.worker.rpc import invoke

logger = logging.getLogger(__name__)
_LOOK_SECONDS = 0.25


class Follower:
    def __init__(self, config: WorkerConfig, code: Path | None, group: GroupFollower) -> None:
        self._stage, self._group = config.stage, group
        self._loading = Loading(config, code, group.rank)
        self._node: Node | None = None
        self._state = "loading"

    async def run(self, lifetime: Lifetime, host: str, http_port: int) -> None:
        """Raises what ended its ranks, or its group."""
        # A rank that hangs holds up the leader's engine, whose liveness probe then ends the group.
        serve_probes(
            host,
            http_port,
            {
                "/healthz": lambda: (200, self._status()),
                "/readyz": lambda: (200 if self._state == "ready" else 503, self._status()),
                "/metrics": lambda: (200, b""),  # the leader's count for the replica
            },
        )
        lifetime.report(self._status())
        if not await lifetime.unless_stopped(self._join()):
            return
        following = asyncio.create_task(self._group.follow(self._on_state))
        tasks = [following, *map(asyncio.create_task, (self._compute(), self._drain(lifetime)))]
        try:
            while not any(task.done() for task in tasks):
                lifetime.report(self._status())
                await asyncio.wait(tasks, timeout=_LOOK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if lifetime.stopping.is_set():
                return
            if following.done():
                raise GroupBroken("the leader of this replica is gone, so all its nodes start again")
            for task in filter(asyncio.Task.done, tasks):
                task.result()
        finally:
            self._state = "closing"
            for task in tasks:
                task.cancel()
            await self._loading.close()

    async def _join(self) -> None:
        self._node = await self._group.join()

    async def _compute(self) -> None:
        engine = await self._loading.set_up(self._node)
        has_served = False
        try:
            while True:
                await invoke(engine.check_health)
                if self._state == "ready" and not has_served:
                    has_served = True
                    logger.info("node %d of stage %r is ready", self._group.rank, self._stage.name)
                    await self._loading.keep_compiled()  # ranks compile when the leader tells them to
                await asyncio.sleep(_LOOK_SECONDS)
        except Exception:
            if self._state == "closing":  # the leader ends all ranks, and then its connection
                await asyncio.Future()
            raise

    async def _drain(self, lifetime: Lifetime) -> None:
        """The leader's requests need these ranks until it has finished them."""
        await lifetime.stopping.wait()
        if self._state != "loading":
            self._group.leave()
            await lifetime.drain(asyncio.sleep(self._stage.drain_seconds), self._stage.drain_seconds)

    def _on_state(self, state: str) -> None:
        self._state = state

    def _status(self) -> dict[str, Any]:
        if self._state != "loading":
            return {"state": self._state}
        activity = self._loading.activity if self._node else "waiting for the other nodes"
        return {"state": self._state, "activity": activity}
