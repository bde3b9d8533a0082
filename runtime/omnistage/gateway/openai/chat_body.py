"""The fields of a chat request, and the stages that each is for."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from omnistage.gateway.media.audio_out import AudioFormat
from omnistage.gateway.openai.fields import (
    ChatGeneration,
    Fields,
    Name,
    Prose,
    Speed,
    VoiceId,
    voice_name,
)
from omnistage.gateway.openai.image_fields import Guidance, Side, Size, Steps, size_from
from omnistage.gateway.pipeline import Settings, honoured
from omnistage.gateway.server.errors import invalid, unsupported
from omnistage.routing.plan import Plan

Modality = Literal["text", "audio", "image"]
MAX_MESSAGES = 10_000


class AudioOptions(Fields):
    voice: Name | VoiceId | None = None
    format: AudioFormat | None = None
    speed: Speed | None = None


class ChatBody(ChatGeneration, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=MAX_MESSAGES)]
    modalities: Annotated[list[Modality], Meta(min_length=1)] | None = None
    audio: AudioOptions | None = None
    tools: Annotated[list[dict[str, Any]], Meta(max_length=1024)] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    logprobs: bool = False
    reasoning_effort: Name | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    echo: bool = False

    # vLLM-Omni's.
    voice: Name | None = None
    speaker: Name | None = None
    instructions: Prose | None = None
    language: Name | None = None
    size: Size | None = None
    width: Side | None = None
    height: Side | None = None
    negative_prompt: Prose | None = None
    num_inference_steps: Steps | None = None
    guidance_scale: Guidance | None = None
    true_cfg_scale: Guidance | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_unless(store=False)
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs `logprobs: true`")
        if self.echo and "audio" in (self.modalities or ()):
            raise unsupported("echo", "what it repeats would not be spoken")
        if self.continue_final_message:
            if self.add_generation_prompt:
                raise invalid("continue_final_message", "it cannot go with `add_generation_prompt: true`")
            self.add_generation_prompt = False
        if not self.tools:
            if self.tool_choice not in (None, "none", "auto"):
                raise invalid("tool_choice", "there are no `tools` to choose from")
            self.tools = self.tool_choice = self.parallel_tool_calls = None
        self.size = size_from(self.size, self.width, self.height)
        self.voice = voice_name((self.audio and self.audio.voice) or self.voice or self.speaker)

    @property
    def echoed(self) -> str:
        """As in vLLM: the last message, where the answer goes on from it."""
        last = self.messages[-1]
        if not (self.echo and (self.add_generation_prompt is False or last["role"] == "assistant")):
            return ""
        content = last.get("content") or ""
        return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)

    def settings(self, plan: Plan, voice: dict[str, Any]) -> Settings:
        """`voice` is what `Voices` makes of the one that is asked for."""
        chat = self.sampling() | self.given(*_CHAT)
        if self.logprobs:
            chat |= self.given("logprobs", "top_logprobs")
        speech: dict[str, Any] = {}
        if any("audio" in step.outputs for step in plan):
            speech = voice | self.given("instructions", "language")
            speech |= self.audio.given("speed") if self.audio else {}
        return honoured(plan, {"chat": chat, "speech": speech, "omni": self.given(*_OMNI)})


def without_nesting(fields: dict[str, Any]) -> dict[str, Any]:
    """vLLM-Omni's curl examples send as a field what the openai package would merge into the body."""
    if isinstance(fields.get("extra_body"), dict):
        fields |= fields.pop("extra_body")
    return fields


_CHAT = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning_effort",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
)
_OMNI = (
    "mm_processor_kwargs",
    "size",
    "negative_prompt",
    "num_inference_steps",
    "guidance_scale",
    "true_cfg_scale",
)
