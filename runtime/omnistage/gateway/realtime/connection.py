"""A realtime connection's life: admit it, carry its events, and close it for a stated reason."""

import asyncio
from contextlib import closing, suppress
from time import monotonic
from typing import Any, Literal

from aiohttp import WSCloseCode, WSMsgType, web

from omnistage.gateway.openai.voices import VOICES
from omnistage.gateway.pipeline import DRAINING, PIPELINE, REQUEST_ID
from omnistage.gateway.realtime import outbox
from omnistage.gateway.realtime.abilities import Abilities
from omnistage.gateway.realtime.duplex import DuplexSession, is_duplex
from omnistage.gateway.realtime.handshake import PROTOCOL, check_caller, check_upgrade
from omnistage.gateway.realtime.intake import Intake
from omnistage.gateway.realtime.outbox import Goodbye
from omnistage.gateway.realtime.session import MAX_SECONDS, Session
from omnistage.gateway.realtime.speech_stream import SpeechStream
from omnistage.gateway.server.bodies import decode_json
from omnistage.gateway.server.budget import CLAIM, Claim
from omnistage.gateway.server.errors import invalid
from omnistage.gateway.server.keys import KEY, KEYS
from omnistage.gateway.server.tasks import own_turn
from omnistage.routing.failure import Failure

SPEECH_STREAM = "/v1/audio/speech/stream"
MAX_CONNECTIONS = 128
"""For one gateway, whose one core also detects the turns of all that send audio."""
MAX_EVENT_BYTES = 21 << 20
"""OpenAI's 15 MiB of audio, as base64."""
CONNECTIONS = web.AppKey("realtime_connections", set[object])
_HEARTBEAT_SECONDS = 40
_CHECK_SECONDS = 0.25
_GOODBYE_SECONDS = 2
_AT_ONCE_BYTES = 256 << 10
_SMALL_SESSION_BYTES = 8 << 20
"""Up to this, a session may use the part of the budget that is kept for small requests."""
_GROWING = (
    "input_audio_buffer.append",
    "conversation.item.create",
    "session.update",
    "response.create",
    "session.config",
    "input.text",
)

AnySession = Session | DuplexSession | SpeechStream
Socket = web.WebSocketResponse[Literal[False]]


async def connect(request: web.Request) -> web.StreamResponse:
    request[KEY], preset = check_caller(request)
    check_upgrade(request)
    socket: Socket = web.WebSocketResponse(
        protocols=[PROTOCOL],
        compress=False,
        heartbeat=_HEARTBEAT_SECONDS,
        timeout=_GOODBYE_SECONDS,
        max_msg_size=MAX_EVENT_BYTES,
        decode_text=False,
    )
    if request.app[DRAINING].is_set():
        raise Failure(503, "this gateway is stopping; connect again", code="gateway_draining")
    if len(connections := request.app[CONNECTIONS]) >= MAX_CONNECTIONS:
        raise Failure(
            429, f"this gateway has {MAX_CONNECTIONS} connections already", code="too_many_connections"
        )
    sending = outbox.Outbox(request[CLAIM], request.path == SPEECH_STREAM)
    connections.add(sending)
    try:
        # First, since the session's tasks take from it whose requests they make.
        with (
            request.app[KEYS].using(request[KEY]),
            closing(_new_session(request, preset, sending)) as session,
        ):
            await socket.prepare(request)
            await _Connection(request, socket, session).serve()
    finally:
        connections.discard(sending)
        sending.close()
    return socket


def _new_session(request: web.Request, preset: dict[str, Any], sending: outbox.Outbox) -> AnySession:
    pipeline, query = request.app[PIPELINE], request.query
    if request.path == SPEECH_STREAM:
        return SpeechStream(request, sending)
    if is_duplex(pipeline.graph, {"duplex": "1"} if request.path == "/v1/duplex" else query):
        return DuplexSession(pipeline, request[REQUEST_ID], query, preset, sending)
    abilities = Abilities(pipeline)
    settings = abilities.first_settings(query.get("model"), query.get("intent"), preset)
    timed = query.get("timings") == "true"
    return Session(pipeline, request.app[VOICES], abilities, settings, timed, sending)


class _Connection:
    def __init__(self, request: web.Request, socket: Socket, session: AnySession) -> None:
        self._request, self._socket, self._session = request, socket, session
        self._outbox, self._held = session.outbox, request[CLAIM].part()
        self._intake = Intake(request.transport, request[CLAIM].part())

    async def serve(self) -> None:
        reading, watching = asyncio.create_task(self._read()), asyncio.create_task(self._watch())
        writing = asyncio.create_task(self._write())
        try:
            done, _ = await asyncio.wait([reading, watching, writing], return_when=asyncio.FIRST_COMPLETED)
            if goodbye := done.pop().result():
                # With a read in progress, aiohttp would close without waiting for the client's answer.
                reading.cancel()
                await asyncio.wait([reading])
                self._session.close()
                await self._say_goodbye(*goodbye)
        finally:
            for task in (reading, watching, writing):
                task.cancel()
            self._session.close()
            self._intake.close()
            await asyncio.wait([reading])  # a thread may be decoding for it

    async def _say_goodbye(self, code: WSCloseCode, reason: str) -> None:
        try:
            async with asyncio.timeout(outbox.STALL_SECONDS):
                await self._outbox.below(0)
                await self._socket.close(code=code, message=reason.encode())
        except TimeoutError:
            self._abort()

    async def _write(self) -> Goodbye | None:
        with suppress(ConnectionError):
            try:
                await self._outbox.write_to(self._socket)
            except TimeoutError:
                self._abort()
        return None

    async def _read(self) -> Goodbye | None:
        while await self._handle_next():
            self._measure()
            await self._outbox.below(outbox.MAX_BYTES)
            await asyncio.sleep(0)
        return None

    async def _handle_next(self) -> bool:
        message = await self._socket.receive()
        if message.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
            return False
        cause = None
        with self._intake.taken(len(message.data)), Claim(self._request.app[PIPELINE].router) as claim:
            try:
                if message.type is not WSMsgType.TEXT:
                    raise invalid(None, "an event is JSON in a text frame, and audio is base64 within it")
                if len(message.data) > _AT_ONCE_BYTES:
                    await own_turn()
                fields = await decode_json(message.data, claim)
                cause = id_[:512] if isinstance(id_ := fields.get("event_id"), str) else None
                if fields.get("type") in _GROWING:
                    self._held.check(claim.size, _SMALL_SESSION_BYTES)
                await self._session.handle(fields, claim)
            except Exception as error:
                self._outbox.send_error(outbox.as_failure(error, self._request[REQUEST_ID]), cause)
        return True

    async def _watch(self) -> Goodbye | None:
        app, now = self._request.app, monotonic()
        expires, must_leave = now + MAX_SECONDS, float("inf")
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            self._measure()
            if self._session.goodbye:
                return self._session.goodbye
            if self._intake.refusal:
                self._outbox.send_error(self._intake.refusal)
                return WSCloseCode.TRY_AGAIN_LATER, "the gateway's buffers are full"
            try:
                app[KEYS].with_digest(self._request[KEY].digest)
            except Failure as failure:
                self._outbox.send_error(failure)
                return WSCloseCode.POLICY_VIOLATION, "the API key is no longer valid"
            draining, now = app[DRAINING].is_set(), monotonic()
            if not draining and now < expires:
                continue
            must_leave = min(must_leave, now + app[PIPELINE].config.drain_seconds - _GOODBYE_SECONDS)
            if self._session.between_turns or now >= must_leave:
                reason = "the gateway is stopping" if draining else "the session is an hour old"
                return WSCloseCode.SERVICE_RESTART, f"{reason}; reconnect"

    def _measure(self) -> None:
        self._held.hold(self._session.size - self._held.size)

    def _abort(self) -> None:
        if self._request.transport:
            self._request.transport.abort()
