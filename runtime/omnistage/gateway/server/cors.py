"""Lets pages from `gateway.cors.origins` call the API. Keys travel in a header, so no cookie is allowed."""

from aiohttp import web

from omnistage.gateway.pipeline import PIPELINE
from omnistage.routing.failure import Failure
from omnistage.spec.configs import is_api

_ASKED = "Access-Control-Request-Headers"
_EXPOSED = "x-request-id, x-ignored-parameters, x-should-retry, retry-after"


def is_allowed(request: web.Request) -> bool:
    cors = request.app[PIPELINE].config.cors
    origin = request.headers.get("Origin", "").lower()
    is_text = (origin + request.headers.get(_ASKED, "")).isascii()  # both are sent back
    return bool(origin and is_text and cors and any(each.lower() in ("*", origin) for each in cors.origins))


def is_preflight(request: web.Request) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def preflight(request: web.Request) -> web.Response:
    if not is_allowed(request):
        raise Failure(403, "add this page's origin to `gateway.cors.origins`", code="origin_not_allowed")
    headers = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": request.headers.get(_ASKED, ""),
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    if request.app[PIPELINE].config.cors and is_api(request.path):
        response.headers.add("Vary", "Origin")
        if is_allowed(request):
            response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"]
            response.headers["Access-Control-Expose-Headers"] = _EXPOSED
