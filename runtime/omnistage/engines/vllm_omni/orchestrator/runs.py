"""A run is one request to vLLM-Omni's orchestrator, with the calls of the stages that it needs."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from omnistage.chunks import Audio, Chunk, Tensors
from omnistage.engine import Request, StageError
from omnistage.engines.vllm.faults import blaming
from omnistage.engines.vllm_omni.config.deploy import Deployment
from omnistage.engines.vllm_omni.orchestrator.async_omni import ProxiedAsyncOmni, ProxiedDuplexOmni
from omnistage.engines.vllm_omni.orchestrator.member_calls import MemberCalls
from omnistage.engines.vllm_omni.orchestrator.progress import Progress
from omnistage.engines.vllm_omni.orchestrator.results import Diverged, Results
from omnistage.engines.vllm_omni.orchestrator.settings import ALL_SETTINGS, Settings
from omnistage.engines.vllm_omni.request_ids import new_omni_request_id

logger = logging.getLogger(__name__)

Start = Callable[[str], Awaitable[AsyncGenerator[Any, None]]]
"""Takes an id, and gives vLLM-Omni's results."""
_SPEECH_IS_IN_TOKENS = ("qwen3_omni_moe", "qwen2_5_omni", "qwen3_tts")
"""The same tokens give the same words at the same times. Other talkers sample where no token shows it."""


class Runs:
    def __init__(
        self, deployment: Deployment, stages: Sequence[str], loop: asyncio.AbstractEventLoop
    ) -> None:
        self._stages, self._topology = stages, deployment.topology
        self._calls: dict[str, MemberCalls] = {}
        self._seconds_a_token = [0.0] * len(stages)
        self.async_omni = (ProxiedDuplexOmni if deployment.is_duplex else ProxiedAsyncOmni)(
            deployment, lambda *order: loop.call_soon_threadsafe(self._post, *order)
        )

    def stages_for(self, *outputs: str) -> int:
        return 1 + max(place for place, part in enumerate(self._topology.parts) if part.output in outputs)

    async def chunks(
        self, request: Request, start: Start, settings: Settings, results: Results
    ) -> AsyncGenerator[Chunk, None]:
        """If a stage is lost, a second run takes the first one's tokens, and goes on from there."""
        lost: StageError | None = None
        while True:
            forcing = replace(settings, forced=[list(tokens.ids) for tokens in results.tokens])
            progress = Progress(self._topology.speakers, self._seconds_a_token)
            try:
                async with aclosing(
                    self.results(request, start, forcing, len(results.tokens), results, progress)
                ) as run:
                    async for result in run:
                        for chunk in results.chunks(result):
                            if isinstance(chunk, Audio):
                                progress.on_speech(chunk.seconds)
                            yield chunk
                return
            except Diverged:
                raise lost or RuntimeError("the model did not take the tokens that it was given") from None
            except StageError as error:
                error.may_start_over &= lost is None
                speaks_anew = results.has_audio and self._topology.name not in _SPEECH_IS_IN_TOKENS
                if not error.may_start_over or speaks_anew:
                    raise
                logger.info("going over the answer again, since a replica of %r was lost", error.stage)
                lost = error
                results.rewind()

    async def results(
        self,
        request: Request,
        start: Start,
        settings: Settings,
        stages: int,
        kept: Results | None = None,
        progress: Progress | None = None,
    ) -> AsyncGenerator[Any, None]:
        """`kept` gets the tokens of the stages whose results do not show them."""
        id_ = new_omni_request_id()

        def deliver(stage_id: int, frames: list[bytearray]) -> None:
            tokens = self.async_omni.proxies[stage_id].deliver(frames)
            if progress:
                progress.tokens[stage_id] += len(tokens)
            if (
                kept
                and not self._topology.parts[stage_id].output
                and self._topology.name in _SPEECH_IS_IN_TOKENS
            ):
                kept.tokens[stage_id].add(tokens)

        async def answer() -> AsyncGenerator[Any, None]:
            with blaming(ALL_SETTINGS, "messages"):
                async with aclosing(await start(id_)) as results:
                    async for result in results:
                        yield result

        self._calls[id_] = calls = MemberCalls(request, id_, self._stages[:stages], deliver)
        self.async_omni.tuners[id_] = settings.tune
        if progress:
            progress.post = calls.post
        try:
            async with aclosing(calls.serve(answer())) as results:
                async for result in results:
                    yield result
        finally:
            del self._calls[id_], self.async_omni.tuners[id_]

    async def session(
        self, request: Request, id_: str, events: AsyncGenerator[Any, None]
    ) -> AsyncGenerator[Any, None]:
        """All of its requests go to the replicas that it has at first, and it ends if one is lost."""

        def deliver(stage_id: int, frames: list[bytearray]) -> None:
            self.async_omni.proxies[stage_id].deliver(frames)

        async def once_held() -> AsyncGenerator[Any, None]:
            await calls.hold()
            async with aclosing(events):
                async for event in events:
                    yield event

        self._calls[id_] = calls = MemberCalls(request, id_, self._stages, deliver)
        try:
            async with aclosing(calls.serve(once_held())) as served:
                async for event in served:
                    yield event
        finally:
            del self._calls[id_]

    def _post(self, stage_id: int, omni_request_id: str, order: Tensors) -> None:
        if calls := self._calls.get(omni_request_id):
            calls.post(stage_id, order)
