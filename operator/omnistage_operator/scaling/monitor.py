"""Polls one pipeline's pods, keeps the latest queue depths, and takes stages to zero and back."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from statistics import fmean
from time import monotonic

import aiohttp

from omnistage.spec.base import GATEWAY
from omnistage.transport.addresses import join_address
from omnistage_operator.client.api import Api
from omnistage_operator.client.kinds import Object, title_of
from omnistage_operator.installation import Installation
from omnistage_operator.observed import Reports
from omnistage_operator.scaling.balance import Balancer
from omnistage_operator.scaling.depth import Load, Source, add_up
from omnistage_operator.scaling.fleet import Fleet, Workload
from omnistage_operator.scaling.zero import Idleness

log = logging.getLogger(__name__)

ANSWER_SECONDS = 3
_MAX_PAGE_BYTES = 64 << 10
_STALE_SECONDS = 20
_SILENT_SECONDS = 10
"""A pod that comes or goes can miss a poll. Only a longer silence is worth a place in the status."""


class Unknown(Exception):
    """Why a queue depth cannot be given."""


class Monitor:
    def __init__(
        self,
        api: Api,
        session: aiohttp.ClientSession,
        installation: Callable[[], Installation],
        on_news: Callable[[], None],
    ) -> None:
        """`on_news` is called when `reports` has changed."""
        self.reports = Reports()
        self.loads: dict[str, Load] = {}
        self.status: Object = {}
        """The pipeline's, as of the last pass."""
        self.wanted: dict[str, bool] = {}
        """For each stage that may stop, whether it should run."""
        self._api, self._session, self._installation, self._on_news = api, session, installation, on_news
        self._fleet = Fleet()
        self._changed = asyncio.Event()
        self._read_at = 0.0
        self._unknown_since: dict[str, float] = {}
        self._idleness: dict[str, Idleness] = {}
        self._balancer = Balancer()
        self._live_requests: deque[float] = deque(maxlen=5)
        self._task = asyncio.create_task(self._run())

    def follow(self, fleet: Fleet) -> None:
        if fleet != self._fleet:
            self._fleet = fleet
            self._changed.set()

    def close(self) -> None:
        self._task.cancel()

    def depth(self, stage: str) -> float:
        """Raises `Unknown`."""
        if stage not in self.loads:
            raise Unknown("the pipeline has no such stage")
        if monotonic() - self._read_at > _STALE_SECONDS:
            raise Unknown("the operator's reading is out of date")
        if self.loads[stage].unknown:
            raise Unknown(self.loads[stage].unknown)
        return self.loads[stage].depth

    async def _run(self) -> None:
        while True:
            self._changed.clear()
            try:
                await self._poll(self._fleet)
            except Exception:
                log.exception("could not read a pipeline's load")
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), self._pause())

    def _pause(self) -> float:
        scaled = [workload for workload in self._fleet.workloads if workload.bounds]
        return 0.5 if any(not workload.replicas for workload in scaled) else 1 if scaled else 5

    async def _poll(self, fleet: Fleet) -> None:
        pages = await asyncio.gather(*map(self._fetch, fleet.sources))
        loads = add_up(fleet.stages, fleet.conducted, dict(zip(fleet.sources, pages, strict=True)))
        if (gateway := loads.get(GATEWAY)) and not gateway.unknown:  # the one count that comes unaveraged
            self._live_requests.append(gateway.depth)
            gateway.depth = fmean(self._live_requests)
        self.loads, self._read_at = loads, monotonic()
        self._balancer.observe(fleet.workloads, loads, self._read_at)
        self._report()
        stoppable = {workload.name: workload for workload in fleet.workloads if workload.may_stop}
        self._idleness = {stage: self._idleness.get(stage) or Idleness(self._read_at) for stage in stoppable}
        self.wanted = {
            stage: self._idleness[stage].is_wanted(workload, loads, self._read_at)
            for stage, workload in stoppable.items()
        }
        if self._installation().provider != "keda":
            wrong = [each for stage, each in stoppable.items() if self.wanted[stage] != bool(each.replicas)]
            await asyncio.gather(*map(self._turn, wrong))

    async def _fetch(self, source: Source) -> bytes | str:
        url = f"http://{join_address(source.host, source.port)}/load"
        authority = self._fleet.authorities.get((source.stage, source.port))
        headers = {"Host": f"{authority}:{source.port}"} if authority else {}
        try:
            async with self._session.get(url, headers=headers, allow_redirects=False) as response:
                if response.status != 200:
                    return f"status {response.status}"
                if (response.content_length or _MAX_PAGE_BYTES) >= _MAX_PAGE_BYTES:
                    return "its answer is not understood"
                return await response.read()
        except TimeoutError:
            return f"no answer in {ANSWER_SECONDS} s"
        except aiohttp.ClientError:
            return "no connection"

    def _report(self) -> None:
        loads, now = self.loads.items(), self._read_at
        self._unknown_since = {
            stage: self._unknown_since.get(stage, now) for stage, load in loads if load.unknown
        }
        lasting = {stage for stage, since in self._unknown_since.items() if now - since >= _SILENT_SECONDS}
        gateway = self.loads.get(GATEWAY)
        reports = Reports(
            has_public_port=gateway.public == gateway.ready
            if gateway and gateway.ready and not gateway.unknown
            else None,
            capacity={stage: load.capacity for stage, load in loads if load.capacity},
            sleeping={stage: load.sleeping for stage, load in loads if load.sleeping},
            silent={stage: load.unknown for stage, load in loads if stage in lasting},
            shares=self._balancer.shares,
            limit=self._balancer.limit,
        )
        if reports != self.reports:
            self.reports = reports
            self._on_news()

    async def _turn(self, workload: Workload) -> None:
        """An HPA leaves a Deployment at zero alone, and takes it up again at one."""
        count, title = int(not workload.replicas), title_of(workload.deployment)
        namespace = workload.deployment["metadata"]["namespace"]
        try:
            if await asyncio.to_thread(self._api.scale, workload.deployment, workload.replicas, count):
                log.info("%s: %s %s", namespace, title, "wakes" if count else "is idle, and stops")
        except Exception as error:
            log.warning("%s: could not scale %s to %d: %r", namespace, title, count, error)
