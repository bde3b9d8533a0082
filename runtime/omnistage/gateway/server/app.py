"""The gateway's routes, and what every request goes through."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from time import time
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from omnistage.gateway import admin, playground, realtime
from omnistage.gateway.media.urls import FETCHER, Fetcher
from omnistage.gateway.openai import videos
from omnistage.gateway.openai.chat import chat_completions
from omnistage.gateway.openai.completions import completions
from omnistage.gateway.openai.embeddings import embeddings
from omnistage.gateway.openai.images import edits, generations
from omnistage.gateway.openai.openapi import openapi
from omnistage.gateway.openai.responses import responses
from omnistage.gateway.openai.speech import generate_sound, speech
from omnistage.gateway.openai.speech_batch import speech_batch
from omnistage.gateway.openai.tokenizer import detokenize, tokenize
from omnistage.gateway.openai.transcriptions import transcriptions, translations
from omnistage.gateway.openai.unknown_fields import HEADER, IGNORED
from omnistage.gateway.openai.voices import VOICES, Voices
from omnistage.gateway.pipeline import BUSY, DRAINING, PIPELINE, REQUEST_ID, Pipeline
from omnistage.gateway.realtime.client_secrets import SIGNING_KEY
from omnistage.gateway.server import cors
from omnistage.gateway.server.bodies import MAX_BODY_BYTES, too_large
from omnistage.gateway.server.budget import CLAIM, Claim
from omnistage.gateway.server.errors import error_response, invalid
from omnistage.gateway.server.keys import KEY, KEYS, Keys
from omnistage.gateway.server.metrics import METRICS, Metrics
from omnistage.gateway.server.replies import FAILURE, LargeReply, json_reply
from omnistage.gateway.spoken_turns import SPOKEN_TURNS, SpokenTurns
from omnistage.gateway.storage import STORAGE, Storage
from omnistage.routing.failure import Failure
from omnistage.spec.configs import is_api

logger = logging.getLogger(__name__)
_OWN_RULES = realtime.SOCKETS
"""These, like the control routes, check credentials and bound their time themselves."""
_INTERNAL = ("/control", "/load", "/metrics")
_GRACE_SECONDS = 5
"""Past a request's own time limit, for its error to be sent. Then a client that does not read is cut off."""


class Api:
    def __init__(self, pipeline: Pipeline, unready: Callable[[], str | None], signing_key: bytes) -> None:
        """`unready` says why the gateway should get no traffic yet."""
        self.draining = asyncio.Event()
        self.public_port: int | None = None
        self._pipeline, self._unready = pipeline, unready
        self._metrics = Metrics(pipeline)
        self._created = int(time())
        self._active = 0
        self._idle = asyncio.Event()
        self.app = app = web.Application(
            middlewares=[self._metrics.middleware, self._guard], client_max_size=MAX_BODY_BYTES
        )
        app[PIPELINE], app[SPOKEN_TURNS] = pipeline, SpokenTurns(pipeline)
        app[DRAINING], app[KEYS] = self.draining, Keys()
        app[STORAGE], app[FETCHER] = Storage(pipeline.config.pipeline), Fetcher(pipeline.config.media_hosts)
        app[VOICES] = Voices(pipeline, app[STORAGE])
        app[SIGNING_KEY] = signing_key
        app[BUSY], app[METRICS] = self._busy, self._metrics
        app.on_cleanup.append(app[FETCHER].close)
        app.on_response_prepare.extend([self._label, cors.add_headers])
        app.add_routes(
            [
                web.post("/v1/chat/completions", chat_completions),
                web.post("/v1/completions", completions),
                web.post("/v1/responses", responses),
                web.post("/v1/images/generations", generations),
                web.post("/v1/images/edits", edits),
                *videos.ROUTES,
                web.post("/v1/audio/speech", speech),
                web.post("/v1/audio/speech/batch", speech_batch),
                web.post("/v1/audio/generate", generate_sound),
                web.get("/v1/audio/voices", app[VOICES].listed),
                web.post("/v1/audio/voices", app[VOICES].upload),
                web.delete("/v1/audio/voices/{name:.+}", app[VOICES].delete),
                web.post("/v1/audio/transcriptions", transcriptions),
                web.post("/v1/audio/translations", translations),
                web.post("/v1/embeddings", embeddings),
                web.post("/tokenize", tokenize),
                web.post("/detokenize", detokenize),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{model:.+}", self._model),
                web.get("/openapi.json", openapi),
                web.get("/healthz", self._health),
                web.get("/health", self._readiness),  # where vLLM's clients look
                web.get("/readyz", self._readiness),
                web.get("/load", self._load),
                web.get("/metrics", self._scrape),
            ]
        )
        for part in (realtime, playground, admin):
            part.install(app)

    async def idle(self) -> None:
        while self._active:
            self._idle.clear()
            await self._idle.wait()

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self._active += 1
        try:
            yield
        finally:
            self._active -= 1
            self._idle.set()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        request[CLAIM] = claim = Claim(self._pipeline.router)
        try:
            with self._busy():
                return await self._handle(request, handler)
        finally:
            claim.release()
            if failure := request.get(FAILURE):  # its frames hold the request's media, and refer back to it
                failure.__traceback__ = failure.__context__ = failure.__cause__ = None

    async def _handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        seconds = self._pipeline.config.request_timeout_seconds
        headers: dict[str, str] = {}
        try:
            if self.public_port and request.path.startswith(_INTERNAL) and self._is_public(request):
                raise web.HTTPNotFound
            if is_api(request.path) and cors.is_preflight(request):
                return cors.preflight(request)
            if request.path in _OWN_RULES or request.path.startswith("/control/"):
                return await handler(request)
            keys = request.app[KEYS]
            if is_api(request.path):
                request[KEY] = keys.check(request.headers.get("Authorization"))
            with keys.using(request[KEY]) if KEY in request and request.method == "POST" else nullcontext():
                async with asyncio.timeout(seconds + _GRACE_SECONDS):
                    response = await handler(request)
                    if isinstance(response, LargeReply):
                        await response.send(request)
                    return response
        except Failure as error:
            failure = error
        except web.HTTPRequestEntityTooLarge:
            failure = too_large()
        except web.HTTPError as error:
            failure = Failure(error.status, f"{request.method} {request.raw_path[:200]!a}: {error.reason}")
            headers = {name: error.headers[name] for name in ["Allow"] if name in error.headers}
        except web.RequestPayloadError:
            failure = invalid(None, "the body does not match its Content-Encoding or its length")
        except ConnectionError:
            failure = Failure(499, "the client hung up")
        except TimeoutError:
            failure = Failure(504, f"the request took over {seconds:g} s", code="request_timeout")
        except Exception:
            logger.exception("request %s failed in the gateway", request[REQUEST_ID])
            failure = Failure(500, f"the gateway failed; its log has request {request[REQUEST_ID]}")
        if request.writer.output_size > len(b"HTTP/1.1 100 Continue\r\n\r\n") and request.transport:
            request.transport.abort()  # an answer has begun, and must not look whole
        request[FAILURE] = failure
        refusal = error_response(failure)
        refusal.headers.update(headers)
        if failure.status in (408, 413):
            refusal.force_close()  # the rest of the body will never be read
        return refusal

    def _is_public(self, request: web.Request) -> bool:
        address = request.get_extra_info("sockname")
        return address is None or address[1] == self.public_port

    async def _label(self, request: web.Request, response: web.StreamResponse) -> None:
        if REQUEST_ID in request:
            response.headers["x-request-id"] = request[REQUEST_ID]
        if IGNORED in request:
            response.headers[HEADER] = request[IGNORED]
        if self.draining.is_set():
            response.headers["Connection"] = "close"
            response.force_close()

    def _describe(self, name: str) -> dict[str, Any]:
        model = {"id": name, "object": "model", "created": self._created, "owned_by": "omnistage"}
        return model | ({"parent": self._pipeline.models[0]} if name in self._pipeline.graph.adapters else {})

    async def _models(self, request: web.Request) -> web.Response:
        names = self._pipeline.models
        return json_reply({"object": "list", "data": [self._describe(name) for name in names]})

    async def _model(self, request: web.Request) -> web.Response:
        return json_reply(self._describe(self._pipeline.model_named(request.match_info["model"])))

    async def _health(self, request: web.Request) -> web.Response:
        return json_reply({"state": "alive"})

    async def _readiness(self, request: web.Request) -> web.Response:
        if reason := "draining" if self.draining.is_set() else self._unready():
            return web.json_response({"state": reason}, status=503)
        return json_reply({"state": "ready"})

    async def _load(self, request: web.Request) -> web.Response:
        return json_reply({"stages": self._pipeline.router.load(), "publicPort": self.public_port})

    async def _scrape(self, request: web.Request) -> web.Response:
        body = generate_latest(self._metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
