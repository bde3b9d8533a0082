"""Starts a pipeline's processes, tells the gateway where the workers are, and restarts what dies."""

import asyncio
import signal
import socket
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any

from omnistage.child import LOOPBACK, Child, probe
from omnistage.local.view import View
from omnistage.spec.base import GATEWAY
from omnistage.spec.pipeline import OmniPipeline
from omnistage.transport.addresses import join_address

_RESTART_SECONDS = (0, 0.5, 2, 5, 15, 30)
_STABLE_SECONDS = 5
_EXIT_SECONDS = 15
"""For a process to close its engine, once its requests are over."""


class StartFailed(Exception):
    pass


class Supervisor:
    def __init__(
        self, pipeline: OmniPipeline, children: Sequence[Child], listening: socket.socket, view: View
    ) -> None:
        self.children = list(children)
        """Those that serve, or are to."""
        self._pipeline, self._view = pipeline, view
        host, port = listening.getsockname()[:2]
        self._address = join_address(LOOPBACK if host in ("::", "0.0.0.0") else host, port)
        self._listening = listening
        self._keepers: dict[Child, asyncio.Task[None]] = {}
        self._stopping = asyncio.Event()
        self._changed = asyncio.Event()
        self._failure: StartFailed | None = None
        self._awaits_edits = False

    async def run(self, reloading: Coroutine[Any, Any, None] | None = None) -> None:
        """Unless it is `reloading`, raises `StartFailed` if a process exits before it has ever been ready."""
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            loop.add_signal_handler(number, self._on_signal)
        self._awaits_edits = reloading is not None
        self._start(self.children)
        chores = [
            asyncio.create_task(each) for each in (self._announce(), self._restart_stuck(), reloading) if each
        ]
        for chore in chores:
            chore.add_done_callback(self._on_chore_done)
        try:
            await self._stopping.wait()
        finally:
            self._stopping.set()
            self._view.close()
            self._listening.close()
            for chore in chores:
                chore.cancel()
            # Gateways first: the requests that they finish may still need every stage.
            drain = 0 if self._failure else self._pipeline.gateway.drain_seconds
            await self._end(
                [child for child in self._keepers if child.stage == GATEWAY], drain + _EXIT_SECONDS
            )
            await self._end(list(self._keepers), _EXIT_SECONDS)
        if self._failure:
            raise self._failure

    def has_given_up(self, child: Child) -> bool:
        return child not in self._keepers

    async def change_to(
        self, pipeline: OmniPipeline, children: list[Child], making_room: list[Child]
    ) -> bool:
        """The new workers start beside the old ones, which serve on if any of the new fails."""
        new = [child for child in children if child not in self.children]
        self._view.say(f"Restarting {', '.join(child.name for child in new) or 'nothing'}")
        await self._end(making_room, _EXIT_SECONDS)
        self._start(workers := [child for child in new if child.stage != GATEWAY])
        await self._until(lambda: all(map(_is_ready, workers)) or any(map(self.has_given_up, workers)))
        if not all(map(_is_ready, workers)):
            await self._end(workers, 0)
            self._view.say("The edit is not applied.")
            return False
        leaving = [child for child in self.children if child not in children]
        # The old gateways' requests may need a stage that is gone from the file.
        stages = {child.stage for child in children}
        self._pipeline, self._view.children = pipeline, children
        self.children = children + [child for child in leaving if child.stage not in stages]
        self._start([child for child in new if child.stage == GATEWAY])
        await self._until(lambda: all(_is_ready(child) or self.has_given_up(child) for child in new))
        self._on_status()
        await self._end([child for child in leaving if child.stage == GATEWAY], _EXIT_SECONDS)
        self.children = children
        self._on_status()
        for child in leaving:
            child.terminate()
        self._view.say("Reloaded")
        return True

    def _start(self, children: Sequence[Child]) -> None:
        for child in children:
            self._keepers[child] = asyncio.create_task(self._keep(child))

    async def _end(self, children: Sequence[Child], seconds: float) -> None:
        if not (keepers := [self._keepers[child] for child in children if child in self._keepers]):
            return
        for child in children:
            child.terminate()
        await asyncio.wait(keepers, timeout=seconds)
        for child in children:
            child.kill()
        await asyncio.wait(keepers)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    def _on_chore_done(self, chore: asyncio.Task[None]) -> None:
        if not chore.cancelled() and (error := chore.exception()):
            self._failure = StartFailed(f"{type(error).__name__}: {error}")
            self._stopping.set()

    def _on_signal(self) -> None:
        if self._stopping.is_set():
            for child in self._keepers:
                child.kill()
        else:
            self._stopping.set()
            with suppress(OSError):  # the terminal may be gone
                self._view.say(
                    "Stopping, once the requests under way are answered. Ctrl-C again stops at once."
                )

    async def _keep(self, child: Child) -> None:
        try:
            await self._run_and_restart(child)
        finally:
            del self._keepers[child]
            self._on_status()

    async def _run_and_restart(self, child: Child) -> None:
        failures = 0
        while not (self._stopping.is_set() or child.is_terminated):
            started = monotonic()
            status = await child.run(self._on_status, lambda line: self._view.log(child, line))
            if self._stopping.is_set() or child.is_terminated:
                return
            cause = f"was ended by signal {-status}" if status < 0 else f"exited with {status}"
            if not child.has_served:
                self._view.show_tail(child)
                last = f": {child.tail[-1]}" if child.tail and status > 0 else ""
                failure = f"{child.name} {cause} before it was ready{last}"
                if self._awaits_edits:
                    self._view.say(failure)
                else:
                    self._failure = StartFailed(failure)
                    self._stopping.set()
                return
            failures = 0 if monotonic() - started > _STABLE_SECONDS else failures + 1
            delay = _RESTART_SECONDS[min(failures, len(_RESTART_SECONDS) - 1)]
            self._view.say(f"{child.name} {cause}; starting it again" + (f" in {delay:g} s" if delay else ""))
            self._on_status()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), delay)

    def _on_status(self) -> None:
        if self._stopping.is_set():
            return
        endpoints: dict[str, list[str]] = {}
        replicas: Counter[str] = Counter()
        for worker in (child for child in self.children if child.stage != GATEWAY and not child.is_follower):
            replicas[worker.stage] += 1
            if _is_ready(worker):
                address = join_address(LOOPBACK, worker.status["streamPort"])
                endpoints.setdefault(worker.stage, []).append(address)
        placing = {GATEWAY, *(stage.name for stage in self._pipeline.stages if stage.places_work)}
        for router in (child for child in self._keepers if child.stage in placing):
            router.tell({"endpoints": endpoints, "replicas": replicas})
        self._view.refresh()
        self._changed.set()
        self._changed.clear()

    async def _announce(self) -> None:
        await self._until(lambda: all(map(_is_ready, self.children)))
        while not (await asyncio.to_thread(probe, self._address, "/readyz"))[0]:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        names = self._pipeline.spec.served_model_names or [self._pipeline.name]
        self._view.say(f"Ready: model {names[0]!r} at http://{self._address}/v1")

    async def _restart_stuck(self) -> None:
        """What a liveness probe does in a cluster. A stuck worker cannot be relied on to say so by itself."""
        heard: dict[int | None, float] = {}
        while True:
            await asyncio.sleep(2)
            before, heard = heard, {}
            patience = {stage.name: stage.stuck_seconds for stage in self._pipeline.stages}
            for worker in self.children:
                if "streamPort" not in worker.status:
                    continue
                pid, address = worker.pid, join_address(LOOPBACK, worker.status["httpPort"])
                _, state = await asyncio.to_thread(probe, address, "/healthz")
                heard[pid] = before[pid] if state is None and pid in before else monotonic()
                is_silent = monotonic() - heard[pid] > patience.get(worker.stage, inf)
                if pid == worker.pid and (state == "stuck" or is_silent):
                    self._view.say(f"{worker.name} is stuck")
                    worker.kill()


def _is_ready(child: Child) -> bool:
    return bool(child.status["state"] == "ready")
