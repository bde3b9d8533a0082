"""/v1/audio/voices, and OpenAI's voice names for a stage that has its own."""

import asyncio
from time import monotonic
from typing import Any

from aiohttp import web
from msgspec import DecodeError, json

from omnistage.gateway.openai.uploaded_voices import UploadedVoices
from omnistage.gateway.pipeline import Pipeline
from omnistage.gateway.server.budget import Claim
from omnistage.gateway.server.replies import json_reply
from omnistage.gateway.storage import Storage
from omnistage.routing.failure import Failure, stage_failure

OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)
_FRESH_SECONDS = 60
_CALL_SECONDS = 5


class Voices:
    def __init__(self, pipeline: Pipeline, storage: Storage) -> None:
        self._uploaded = UploadedVoices(storage)
        graph = pipeline.graph
        self._pools = pipeline.router.pools
        self._nodes = graph.between(graph.routes.speech) if graph.routes.speech else []
        if not self._nodes and "audio" in graph.outputs:
            self._nodes = [graph.outputs["audio"]]
        self._nodes = [node for node in self._nodes if node.role in ("speech", "omni", "custom")]
        self._names: list[str] | None = None
        self._asking: asyncio.Task[None] | None = None
        self._fresh_until = 0.0
        self._trouble: Failure | None = None

    async def settings_for(self, voice: str | None, claim: Claim) -> dict[str, Any]:
        """What tells the stages how to speak. With an uploaded voice, they get its recording too."""
        if voice and voice not in OPENAI_VOICES and (own := await self._uploaded.settings_of(voice, claim)):
            return own | {"voice": voice}
        return {"voice": voice} if (voice := await self._resolve(voice)) else {}

    async def _resolve(self, voice: str | None) -> str | None:
        """None is the stage's default. The other names of OpenAI's are dealt out over the stage's own."""
        if voice not in OPENAI_VOICES:
            return voice
        names = await self._known()
        if names is None:  # no replica is up. Our own engines have a default; a user's may need the name.
            return voice if all(node.role == "custom" for node in self._nodes) else None
        if voice in names:
            return voice
        place = OPENAI_VOICES.index(voice)
        return names[place % len(names)] if place and names else None

    async def listed(self, request: web.Request) -> web.Response:
        own, uploaded = await self._own(), await self._uploaded.all()
        names = list(dict.fromkeys([*own, *(voice.name for voice in uploaded), *OPENAI_VOICES]))
        return json_reply({"voices": names, "uploaded_voices": [voice.shown() for voice in uploaded]})

    async def upload(self, request: web.Request) -> web.Response:
        voice = await self._uploaded.add(request, [*await self._own(), *OPENAI_VOICES])
        return json_reply({"success": True, "voice": voice.shown()})

    async def delete(self, request: web.Request) -> web.Response:
        await self._uploaded.delete(request.match_info["name"])
        return json_reply({"success": True})

    async def _own(self) -> list[str]:
        if not self._nodes:
            raise Failure(404, "this pipeline has no stage that speaks", code="route_not_served")
        if (names := await self._known()) is None:
            assert self._trouble
            raise self._trouble.with_traceback(None)
        return names

    async def _known(self) -> list[str] | None:
        """Only the first request waits. Later ones use what is known while the stage is asked again."""
        if monotonic() > self._fresh_until and (self._asking is None or self._asking.done()):
            self._asking = asyncio.create_task(self._ask())
        if self._names is None and self._asking:
            await asyncio.shield(self._asking)
        return self._names

    async def _ask(self) -> None:
        try:
            for node in self._nodes:
                if (names := await self._names_of(node.name)) is not None:
                    break
            else:
                names = list(OPENAI_VOICES)
            self._names, self._fresh_until = names, monotonic() + _FRESH_SECONDS
        except Failure as failure:
            self._trouble = failure
            if failure.status != 503:  # asking again at once would make every request wait for it
                self._fresh_until = monotonic() + _FRESH_SECONDS

    async def _names_of(self, stage: str) -> list[str] | None:
        replica = next((each for each in self._pools[stage].replicas.values() if each.capacity), None)
        if replica is None or replica.state is None:
            raise Failure(
                503, "no replica is ready to name its voices", stage=stage, code="stage_unavailable"
            )
        if "voices" not in replica.state.methods:
            return None
        reply = await replica.call("voices", b"{}", _CALL_SECONDS)
        if reply.error:
            raise stage_failure(502, stage, "to name its voices", reply.error)
        try:
            return json.decode(reply.result, type=list[str])
        except DecodeError:
            raise Failure(502, "its method `voices` must return a list of names", stage=stage) from None


VOICES = web.AppKey("voices", Voices)
