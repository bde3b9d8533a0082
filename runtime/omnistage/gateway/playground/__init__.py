"""The page at /, and the timings that it shows."""

from importlib.resources import files

from aiohttp import web

from omnistage.gateway.pipeline import PIPELINE
from omnistage.gateway.playground.sight import Sight
from omnistage.gateway.playground.state import state_of
from omnistage.gateway.playground.timings import Timings
from omnistage.gateway.server.keys import KEYS
from omnistage.gateway.server.replies import json_reply

_SIGHT = web.AppKey("sight", Sight)
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
        "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def install(app: web.Application) -> None:
    timings = Timings()
    app[PIPELINE].observers.append(timings.on_finished)
    app.middlewares.append(timings.attach)
    if app[PIPELINE].config.playground:
        app[_SIGHT] = Sight()
        app.add_routes(
            [web.get("/", _file), web.get("/playground/state", _state), web.get("/playground/{name}", _file)]
        )


async def _file(request: web.Request) -> web.Response:
    """The files are the same for every pipeline, so they need no key."""
    name = request.match_info.get("name", "index.html")
    for file in (files(__name__) / "static").iterdir():
        if file.name == name and (type_ := _TYPES.get(name.rpartition(".")[2])):
            return web.Response(body=file.read_bytes(), content_type=type_, charset="utf-8", headers=_HEADERS)
    raise web.HTTPNotFound


async def _state(request: web.Request) -> web.Response:
    request.app[KEYS].check(request.headers.get("Authorization"))
    response = json_reply(await state_of(request.app[PIPELINE], request.app[_SIGHT]))
    response.headers["Cache-Control"] = "no-store"
    return response
