"""The fields of a chat request, and the stages that each is for."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from omnistage.gateway.audio_out import AudioFormat
from omnistage.gateway.errors import invalid
from omnistage.routing.plan import Plan
from omnistage.spec.graph import Role

Count = Annotated[int, Meta(ge=1, le=2**31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Share = Annotated[float, Meta(ge=0, le=1)]
Speed = Annotated[float, Meta(ge=0.25, le=4)]


class AudioOptions(Struct, forbid_unknown_fields=True):
    voice: str | None = None
    format: AudioFormat | None = None
    speed: Speed | None = None


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class ChatBody(Struct, forbid_unknown_fields=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=10_000)]
    model: str | None = None
    modalities: Annotated[list[Literal["text", "audio"]], Meta(min_length=1)] | None = None
    audio: AudioOptions | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    metadata: dict[str, Any] = {}
    stage_params: dict[str, dict[str, Any]] = {}

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Share | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: str | Annotated[list[str], Meta(max_length=64)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    min_tokens: Annotated[int, Meta(ge=0, le=2**31)] | None = None
    ignore_eos: bool | None = None
    stop_token_ids: list[Annotated[int, Meta(ge=0, le=2**31)]] | None = None

    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None

    # Taken at the value that asks for nothing, and where they cannot change an answer.
    n: int = 1
    logprobs: bool = False
    store: bool = False
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    service_tier: Literal["auto", "default"] | None = None

    def __post_init__(self) -> None:
        for name, idle in (("n", 1), ("logprobs", False), ("store", False)):
            if getattr(self, name) != idle:
                raise invalid(name, f"only {str(idle).lower()} is supported", "unsupported_parameter")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        if self.response_format == {"type": "text"}:
            self.response_format = None
        if not self.tools:
            self.tools = self.parallel_tool_calls = None
            self.tool_choice = None if self.tool_choice in ("none", "auto") else self.tool_choice

    def settings(self, plan: Plan) -> dict[Role, dict[str, Any]]:
        own = _given(self, "tools", "tool_choice", "parallel_tool_calls", "response_format")
        if own and not any(step.node.role == "custom" for step in plan):
            raise invalid(next(iter(own)), "no stage of this pipeline supports it", "unsupported_parameter")
        speech = _given(self.audio, "voice", "speed") if self.audio else {}
        return {"chat": _given(self, *_SAMPLING), "speech": speech, "custom": own}


_SAMPLING = (
    "temperature",
    "top_p",
    "max_tokens",
    "stop",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "top_k",
    "min_p",
    "repetition_penalty",
    "min_tokens",
    "ignore_eos",
    "stop_token_ids",
)


def _given(fields: Struct, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(fields, name)) is not None}
