"""The WebSocket routes: a live conversation in OpenAI's protocol, and two of vLLM-Omni's."""

from aiohttp import web

from omnistage.gateway.realtime import client_secrets
from omnistage.gateway.realtime.connection import CONNECTIONS, SPEECH_STREAM, connect

SOCKETS = ("/v1/realtime", "/v1/duplex", SPEECH_STREAM)


def install(app: web.Application) -> None:
    app[CONNECTIONS] = set()
    for path in SOCKETS:
        app.router.add_get(path, connect, allow_head=False)
    app.router.add_post("/v1/realtime/client_secrets", client_secrets.create)
