"""A gateway's life: find workers, serve, drain."""

import asyncio
import logging
import socket

from aiohttp import web

from omnistage.discovery import Discovery
from omnistage.gateway.pipeline import Pipeline
from omnistage.gateway.server.app import Api
from omnistage.gateway.server.connections import prepare, runner_for
from omnistage.gateway.server.heap import tend_heap
from omnistage.lifetime import Lifetime
from omnistage.routing.router import Bounds, Router
from omnistage.spec.base import GATEWAY
from omnistage.spec.configs import GatewayConfig
from omnistage.transport.credentials import Credentials
from omnistage.transport.dialer import Dialer

logger = logging.getLogger(__name__)
_LINGER_SECONDS = 3
"""A terminating pod still gets connections, until every node and load balancer has heard."""


class Gateway:
    def __init__(self, config: GatewayConfig, credentials: Credentials, selector: str | None) -> None:
        """Without a `selector`, `omnistage up` says where the workers are."""
        self._config = config
        self._dialer = Dialer(credentials, GATEWAY)
        self._router = Router(config.graph.by_name, self._dialer.dial, Bounds.of(config))
        self._discovery = Discovery(self._router, selector)
        self._api = Api(Pipeline(config, self._router), self._discovery.unready, credentials.signing_key)

    async def run(self, lifetime: Lifetime, listening: socket.socket, public: socket.socket | None) -> None:
        discovering = self._discovery.start(lifetime)
        runner = runner_for(self._api.app)
        await runner.setup()
        self._api.public_port = public.getsockname()[1] if public else None
        sites = []
        for each in filter(None, (listening, public)):
            prepare(each, self._config.request_timeout_seconds)
            sites.append(web.SockSite(runner, each, backlog=4096))
        tending = asyncio.create_task(tend_heap(lambda: not self._router.held_bytes))
        try:
            for site in sites:
                await site.start()
            lifetime.report({"state": "ready"})
            logger.info("serving %r on port %d", self._config.pipeline, listening.getsockname()[1])
            await lifetime.unless_stopped(_end_of(discovering))
            self._api.draining.set()
            linger = _LINGER_SECONDS if self._discovery.in_cluster else 0
            if not await lifetime.drain(self._drain(sites, linger), linger + self._config.drain_seconds):
                logger.warning("stopping with %d requests unfinished", len(self._router.runs))
        finally:
            discovering.cancel()
            tending.cancel()
            self._router.close()
            await lifetime.drain(self._api.idle(), 1)  # for the errors of unfinished requests to be sent
            await runner.cleanup()
            self._dialer.close()

    async def _drain(self, sites: list[web.SockSite], linger: float) -> None:
        await asyncio.sleep(linger)
        for site in sites:
            await site.stop()
        await self._api.idle()


async def _end_of(discovering: "asyncio.Future[None]") -> None:
    """A drain still needs discovery, for failover."""
    await asyncio.shield(discovering)
