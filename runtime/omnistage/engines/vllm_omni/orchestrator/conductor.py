"""Makes one stage of a model's several: it builds their requests, calls them and reads what they give."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from omnistage.chunks import Chunk, Data
from omnistage.engine import Request, RequestError, rpc
from omnistage.engines.context import EngineContext
from omnistage.engines.vllm.transcription.voice_activity import load_detector
from omnistage.engines.vllm_omni.config.rules import CONDUCTOR_SLOTS
from omnistage.engines.vllm_omni.descriptor import VllmOmniSource
from omnistage.engines.vllm_omni.life import OmniEngine
from omnistage.engines.vllm_omni.orchestrator.settings import Diffusion, Route, Sampling, Writing, share_out
from omnistage.spec.stage import Stage

if TYPE_CHECKING:
    from omnistage.engines.vllm_omni.config.deploy import Deployment
    from omnistage.engines.vllm_omni.orchestrator.frontend import Frontend
    from omnistage.engines.vllm_omni.orchestrator.runs import Runs


class Conductor(OmniEngine):
    max_concurrency = CONDUCTOR_SLOTS
    _runs: "Runs | None" = None

    def __init__(self, stage: Stage, engine_context: EngineContext) -> None:
        super().__init__(stage, engine_context)
        self._members, self._loop = engine_context.members, asyncio.get_running_loop()
        self._frontends: dict[Route, Frontend] = {}
        self._takes: list[type[Struct]] = []

    async def setup(self) -> None:
        if self._members[0].source.is_duplex:
            await asyncio.to_thread(load_detector)
        await self.load(self._members, self._start)
        self.reads_aloud = "speech" in self._frontends

    async def generate(self, request: Request) -> AsyncIterator[Chunk]:
        first, *others = self._frontends
        route = next((route for route in others if route in request.wanted), first)
        if list(request.wanted) == [Data.kind] and "session" in self._frontends:
            route = "session"
        elif route == "session":
            raise RequestError("this model speaks only in a session at /v1/realtime", code="route_not_served")
        settings = share_out(request.params, self._members, self._takes, route, bool(request.messages))
        async with aclosing(self._frontends[route].answer(request, settings)) as chunks:
            async for chunk in chunks:
                yield chunk

    @rpc
    async def voices(self) -> list[str]:
        return [voice for frontend in self._frontends.values() for voice in frontend.voices]

    @rpc
    async def sleep(self, level: Any = 1) -> None:
        """It has nothing to free. But requests then wait before the model, and are in no update's way."""

    @rpc
    async def wake(self) -> None:
        """Requests come in again."""

    async def check_health(self) -> None:
        if self._runs and self._runs.async_omni.errored:
            raise RuntimeError("vLLM-Omni's orchestrator has died; its log says why")

    async def close(self) -> None:
        try:
            if self._runs:
                if reading := self._runs.async_omni.final_output_task:
                    reading.cancel()  # or it takes the end for a crash, and logs one
                await asyncio.to_thread(self._runs.async_omni.engine.shutdown)
        finally:
            await super().close()

    def _start(self, deployment: "Deployment") -> None:
        from omnistage.engines.vllm_omni.orchestrator.chat import Chat
        from omnistage.engines.vllm_omni.orchestrator.diffusion import Images, Sounds, Videos
        from omnistage.engines.vllm_omni.orchestrator.duplex import Sessions
        from omnistage.engines.vllm_omni.orchestrator.runs import Runs
        from omnistage.engines.vllm_omni.orchestrator.speech import DiffusionSpeech, Speech

        os.environ["SPEAKER_SAMPLES_DIR"] = str(self.folder / "speakers")
        self._runs = runs = Runs(deployment, [member.name for member in self._members], self._loop)
        parts, outputs = deployment.topology.parts, deployment.topology.outputs
        self._takes = [
            Diffusion if part.is_diffusion else Writing if part.output == "text" else Sampling
            for part in parts
        ]
        if deployment.is_duplex and not runs.async_omni.duplex_capabilities.supports_chat_completions:
            outputs = set()
        if "text" in outputs:
            first = VllmOmniSource.of(self._members[0])
            self._frontends["text"] = Chat(deployment, runs, first.args if first else {})
        elif deployment.topology.name == "omnivoice":
            self._frontends["speech"] = DiffusionSpeech(deployment, runs)
        elif "audio" in outputs and parts[0].is_diffusion:
            self._frontends["sound"] = Sounds(deployment, runs)
        elif "audio" in outputs:
            self._frontends["speech"] = Speech(deployment, runs)
        if "image" in outputs:
            self._frontends["image"] = Images(deployment, runs)
        if "video" in outputs:
            self._frontends["video"] = Videos(deployment, runs)
        if deployment.is_duplex:
            defaults = share_out({}, self._members, self._takes, "session", False)
            self._frontends["session"] = Sessions(deployment, runs, defaults)
