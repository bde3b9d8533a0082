"""The gRPC server's life, which follows the gateway's."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from aiohttp import web
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from smg_grpc_proto import vllm_engine_pb2_grpc

from omnistage.gateway.grpc.service import SERVICE, VllmEngine
from omnistage.gateway.pipeline import DRAINING, PIPELINE
from omnistage.spec.configs import GRPC_ADDRESS_VARIABLE, GRPC_PORT

logger = logging.getLogger(__name__)
_LINGER_SECONDS = 3
"""A terminating pod still gets connections, until every node and load balancer has heard."""
_MOST_CALLS = 10_000
_OPTIONS = [
    ("grpc.max_receive_message_length", 16 << 20),
    ("grpc.so_reuseport", 1),  # the gateways of `omnistage up` share a port
    # Routers ping their idle connections, which gRPC's defaults answer by hanging up.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
]


@asynccontextmanager
async def server_for(app: web.Application) -> AsyncIterator[None]:
    server = grpc.aio.server(options=_OPTIONS, maximum_concurrent_rpcs=_MOST_CALLS)
    vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server(VllmEngine(app), server)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    await checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    port = server.add_insecure_port(os.environ.get(GRPC_ADDRESS_VARIABLE) or f"[::]:{GRPC_PORT}")
    await server.start()
    logger.info("serving gRPC on port %d", port)

    async def drain() -> None:
        await app[DRAINING].wait()
        await checks.enter_graceful_shutdown()
        await asyncio.sleep(_LINGER_SECONDS)
        await server.stop(app[PIPELINE].config.drain_seconds)

    draining = asyncio.create_task(drain())
    try:
        yield
    finally:
        await server.stop(1)
        draining.cancel()
