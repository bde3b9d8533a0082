"""vLLM's gRPC API. Only this file may be imported without the `grpc` extra."""

from collections.abc import AsyncIterator

from aiohttp import web

from omnistage.extras import check_extra


async def serving(app: web.Application) -> AsyncIterator[None]:
    check_extra("grpc", "grpc", "grpc_health", "grpc_reflection", "smg_grpc_proto")
    from omnistage.gateway.grpc.server import server_for

    async with server_for(app):
        yield
