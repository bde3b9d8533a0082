"""Who may open a realtime connection."""

from typing import Any
from urllib.parse import unquote, urlsplit

from aiohttp import web

from omnistage.gateway.realtime.client_secrets import redeemed
from omnistage.gateway.server import cors
from omnistage.gateway.server.errors import invalid
from omnistage.gateway.server.keys import KEYS, Key, bearer
from omnistage.routing.failure import Failure

PROTOCOL = "realtime"
_KEY_PROTOCOL = "openai-insecure-api-key."
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def check_upgrade(request: web.Request) -> None:
    if "Upgrade" not in request.headers:
        raise invalid(None, "this route is a WebSocket; a proxy in front must pass the Upgrade header on")
    # aiohttp would log subprotocols that it cannot match, and one of them can be a key.
    if "Sec-WebSocket-Protocol" in request.headers and PROTOCOL not in _protocols(request):
        raise invalid(None, f"the subprotocols must include `{PROTOCOL}`")


def check_caller(request: web.Request) -> tuple[Key, dict[str, Any]]:
    """Its API key, and the settings that its client secret carries."""
    keys, authorization = (
        request.app[KEYS],
        request.headers.get("Authorization") or _key_from_browser(request),
    )
    takes_secrets = "speech" not in request.path
    caller = (takes_secrets and redeemed(request, bearer(authorization))) or (keys.check(authorization), {})
    if not keys.required and (origin := request.headers.get("Origin")) and not cors.is_allowed(request):
        # Browsers let any site open a WebSocket to any host, one on the visitor's own network included.
        hosts = [request.host, *request.headers.get("X-Forwarded-Host", "").split(",")]
        if _host_of(origin) not in {*_LOOPBACK, *(_host_of(f"//{host.strip()}") for host in hosts if host)}:
            message = (
                "a page from another host can connect only with an API key, or from `gateway.cors.origins`"
            )
            raise Failure(403, message, code="origin_not_allowed")
    return caller


def _key_from_browser(request: web.Request) -> str | None:
    """A browser can set no header but this one, which allows few characters: others are percent-encoded."""
    for protocol in _protocols(request):
        if protocol.startswith(_KEY_PROTOCOL):
            return f"Bearer {unquote(protocol.removeprefix(_KEY_PROTOCOL))}"
    return None


def _protocols(request: web.Request) -> list[str]:
    return [protocol.strip() for protocol in request.headers.get("Sec-WebSocket-Protocol", "").split(",")]


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or url
    except ValueError:
        return url
