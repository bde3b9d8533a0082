"""A model that reads text aloud."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from vllm_omni.entrypoints.openai import api_server
from vllm_omni.entrypoints.openai.protocol.audio import OpenAICreateSpeechRequest

from omnistage.chunks import Chunk
from omnistage.engine import Request, RequestError
from omnistage.engines.vllm.chat.special_tokens import SpecialTokens
from omnistage.engines.vllm_omni.config.deploy import Deployment
from omnistage.engines.vllm_omni.orchestrator.frontend import Frontend
from omnistage.engines.vllm_omni.orchestrator.results import Results
from omnistage.engines.vllm_omni.orchestrator.runs import Runs
from omnistage.engines.vllm_omni.orchestrator.settings import Settings
from omnistage.sentences import sentences_in
from omnistage.spec.base import REQUEST

_WHOLE_TEXT = ("audex_tta", "minimax_music3", "omnivoice")
"""Their text describes one sound, or each sentence would get a voice of its own."""
_OMNIVOICE_PROMPT = {
    "ref_audio": "ref_audio",
    "ref_text": "ref_text",
    "language": "lang",
    "instructions": "instruct",
}
_OMNIVOICE_TOKENS = [f"<|{part}_{end}|>" for part in ("lang", "instruct", "text") for end in ("start", "end")]


class Speech(Frontend):
    def __init__(self, deployment: Deployment, runs: Runs) -> None:
        super().__init__(deployment, runs)
        self._set_up(deployment.model)

    def _set_up(self, model: str) -> None:
        self._serving = api_server.OmniOpenAIServingSpeech(
            self.async_omni, self.models(), request_logger=None, model_name=model
        )
        self.voices = sorted(self._serving._get_available_speakers())
        self._has_speeds = self._serving._uses_native_speed_control()

    async def answer(self, request: Request, settings: Settings) -> AsyncGenerator[Chunk, None]:
        prompt = self.as_text(settings.prompt) | {
            "seed": settings.stages[0].get("seed")
        }  # for its code predictor
        if not str(prompt.get("ref_audio", "data:")).startswith("data:"):
            raise RequestError(
                "no URL is fetched; send a data: URL", param="ref_audio", code="url_not_allowed"
            )
        if prompt.keys() & {"ref_audio", "speaker_embedding"}:
            prompt.pop("voice", None)  # OpenAI's clients must send one
            if self.deployment.topology.name == "qwen3_tts" and "ref_text" not in prompt:
                prompt.setdefault("x_vector_only_mode", True)  # as it does for a voice that it stores itself
        self.check_voice(prompt, self._has_speeds)
        async for text in self._utterances(request):
            start, results = partial(self._start, text, prompt), Results(self.runs.stages_for("audio"))
            async with aclosing(self.runs.chunks(request, start, settings, results)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def _utterances(self, request: Request) -> AsyncIterator[str]:
        """A client's text is spoken whole, and a stage's sentence by sentence, while it is written."""
        chunks = aiter(request.input)
        if (first := await anext(chunks, None)) is None:
            return
        if first.source == REQUEST or self.deployment.topology.name in _WHOLE_TEXT:
            yield self.text_of([first, *[chunk async for chunk in chunks]])
            return

        async def checked() -> AsyncIterator[Chunk]:
            chunk: Chunk | None = first
            while chunk is not None:
                self.text_of([chunk])
                yield chunk
                chunk = await anext(chunks, None)

        async for sentence in sentences_in(checked()):
            yield self.as_text(sentence)

    async def _start(self, text: str, prompt: dict[str, Any], id_: str) -> Any:
        speech = OpenAICreateSpeechRequest(input=text, stream=True, response_format="pcm", **prompt)
        _, results, _ = await self._serving._prepare_speech_generation(speech, request_id=id_)
        # Or it would take for granted that the one engine that it knows remembers the reference.
        self._serving._discard_ref_audio_artifact_warmup(id_)
        return results


class DiffusionSpeech(Speech):
    """OmniVoice. It has no voices by name: one is cloned, described in `instructions`, or made up."""

    def _set_up(self, model: str) -> None:
        self._serving = api_server.OmniOpenAIServingSpeech.for_diffusion(self.async_omni, model)
        self._has_speeds, self.as_text = False, SpecialTokens([*_OMNIVOICE_TOKENS, "<|denoise|>"]).as_text

    async def _start(self, text: str, prompt: dict[str, Any], id_: str) -> Any:
        for name in prompt.keys() - {*_OMNIVOICE_PROMPT, "voice", "seed"}:
            raise RequestError(f"this model takes no {name}", param=name, code="unsupported_parameter")
        asked = {"input": text} | {
            to: prompt[name] for name, to in _OMNIVOICE_PROMPT.items() if name in prompt
        }
        if "ref_audio" in asked:
            samples, rate, _ = await self._serving._resolve_ref_audio(asked["ref_audio"])
            asked["ref_audio"] = (np.asarray(samples, np.float32), rate)
        (sampling,) = deepcopy(self.async_omni.default_sampling_params_list)
        sampling.extra_args = (sampling.extra_args or {}) | {"seed": prompt["seed"]}
        return self.async_omni.generate(prompt=asked, request_id=id_, sampling_params_list=[sampling])
