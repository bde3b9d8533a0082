"""What the ways to ask a model share. Each uses vLLM-Omni's own request building, which knows its prompts."""

from collections.abc import AsyncGenerator, Sequence
from typing import Any

from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels

from omnistage.chunks import Chunk, Text
from omnistage.engine import Request, RequestError
from omnistage.engines.vllm.chat.special_tokens import SpecialTokens
from omnistage.engines.vllm_omni.config.deploy import Deployment
from omnistage.engines.vllm_omni.orchestrator.conversation import in_order
from omnistage.engines.vllm_omni.orchestrator.runs import Runs
from omnistage.engines.vllm_omni.orchestrator.settings import Settings


class Frontend:
    def __init__(self, deployment: Deployment, runs: Runs) -> None:
        self.deployment, self.runs, self.async_omni = deployment, runs, runs.async_omni
        self.voices: list[str] = []
        self.tokenizer = (
            None if deployment.topology.parts[0].is_diffusion else self.async_omni.renderer.tokenizer
        )
        self.as_text = (SpecialTokens.of(self.tokenizer) if self.tokenizer else SpecialTokens(())).as_text

    def answer(self, request: Request, settings: Settings) -> AsyncGenerator[Chunk, None]:
        raise NotImplementedError

    def models(self) -> Any:
        return OpenAIServingModels(
            self.async_omni, [BaseModelPath(self.deployment.model, self.deployment.model)]
        )

    def text_of(self, chunks: Sequence[Chunk]) -> Any:
        for kind in {chunk.kind for chunk in chunks} - {Text.kind}:
            raise RequestError(f"for this output the model takes no {kind}", param="messages")
        return self.as_text("\n".join(chunk.text for chunk in in_order(chunks) if isinstance(chunk, Text)))

    def check_voice(self, prompt: dict[str, Any], native_speed: bool = False) -> None:
        if not native_speed and prompt.pop("speed", 1) != 1:
            raise RequestError("this model has one speed", param="speed", code="unsupported_parameter")
        if self.voices and "voice" in prompt and str(prompt["voice"]).lower() not in self.voices:
            message = f"there is no voice {prompt['voice']!r:.70}; the model has {', '.join(self.voices)}"
            raise RequestError(message, param="voice")


def unless_refused(answer: Any) -> Any:
    if refusal := getattr(answer, "error", None):
        if 400 <= refusal.code < 500:
            raise RequestError(refusal.message, status=refusal.code, param=refusal.param)
        raise RuntimeError(refusal.message)
    return answer
