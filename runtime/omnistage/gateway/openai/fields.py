"""The fields that several routes' bodies have."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from omnistage.gateway.openings import SESSION_HEADER
from omnistage.gateway.pipeline import PipelineRequest
from omnistage.gateway.server.errors import invalid, unsupported
from omnistage.sampling import (
    Bias,
    Count,
    Natural,
    Penalty,
    RepetitionPenalty,
    Seed,
    Share,
    Temperature,
    TopK,
)

MAX_CHOICES = 128
_MAX_ECHO = 4 << 20

Speed = Annotated[float, Meta(ge=0.25, le=4)]
Name = Annotated[str, Meta(max_length=256)]
Prose = Annotated[str, Meta(max_length=100_000)]
Priority = Annotated[int, Meta(ge=-(2**31), le=2**31, description="Lower is sooner.")]
Alternatives = Annotated[int, Meta(ge=0, le=20)]


class Fields(Struct, forbid_unknown_fields=True, kw_only=True):
    def given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def refuse_unless(self, **idle: Any) -> None:
        """These are taken only at the value that asks for nothing, which many clients send."""
        for name, value in idle.items():
            if getattr(self, name) != value:
                raise unsupported(name, f"only {str(value).lower()} is supported")


class VoiceId(Fields):
    id: Name


def voice_name(voice: str | VoiceId | None) -> str | None:
    return voice.id if isinstance(voice, VoiceId) else voice or None


class ForStages(Fields, kw_only=True):
    model: str | None = None
    metadata: dict[str, Any] = {}
    stage_params: Annotated[dict[str, dict[str, Any]], Meta(description="Settings by stage name.")] = {}
    sampling_params_list: Annotated[list[dict[str, Any]], Meta(description="Settings in stage order.")] = []

    def ask(self, **fields: Any) -> PipelineRequest:
        return PipelineRequest(
            model=self.model,
            metadata=self.metadata,
            stage_params=self.stage_params,
            sampling_params_list=self.sampling_params_list,
            **fields,
        )


class Sampling(ForStages, kw_only=True):
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: TopK | None = None
    min_p: Share | None = None
    seed: Seed | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None

    def sampling(self) -> dict[str, Any]:
        settings = self.given(*_SAMPLING)
        if limit := settings.pop("max_completion_tokens", None):
            settings["max_tokens"] = limit
        return settings


class StreamOptions(Fields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class Generation(Sampling, kw_only=True):
    """What chat and plain completions share."""

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    priority: Priority = 0
    request_id: Annotated[str, Meta(min_length=1, max_length=256, description="Shown in `id`.")] | None = None

    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False
    routed_experts_prompt_start: Natural | None = None

    # These cannot change an answer.
    user: str | None = None
    session_id: str | None = None
    prompt_cache_key: str | None = None
    stream_interval: Count | None = None

    stop: str | Annotated[list[str], Meta(max_length=64)] | None = None
    stop_token_ids: Annotated[list[Natural], Meta(max_length=1024)] | None = None
    logit_bias: dict[str, Bias] | None = None
    min_tokens: Natural | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    bad_words: Annotated[list[Name], Meta(max_length=256)] | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.response_format == {"type": "text"}:
            self.response_format = None
        if self.response_format is not None and not isinstance(self.response_format.get("type"), str):
            raise invalid("response_format.type", "must be a string, such as json_object or json_schema")

    def session(self, headers: Mapping[str, str]) -> str | None:
        return headers.get(SESSION_HEADER) or self.prompt_cache_key or self.session_id

    def prompt_settings(self) -> dict[str, Any]:
        """With any, the stage tells of its prompt."""
        if self.stream and self.prompt_logprobs is not None:
            raise unsupported("prompt_logprobs", "they are not streamed")
        return self.given("prompt_logprobs") | ({"return_token_ids": True} if self.return_token_ids else {})

    def check_echo(self, characters: int) -> None:
        if self.n * characters > _MAX_ECHO:
            raise invalid("echo", f"with `n`, it would repeat more than {_MAX_ECHO:,} characters")

    def ask(self, **fields: Any) -> PipelineRequest:
        return super().ask(priority=self.priority, **fields)

    def sampling(self) -> dict[str, Any]:
        return super().sampling() | self.given(*_GENERATION) | self.prompt_settings()


class ChatGeneration(Generation, kw_only=True):
    """What a chat and a response share."""

    parallel_tool_calls: bool | None = None
    top_logprobs: Alternatives | None = None
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    # These cannot change an answer.
    store: bool = False
    safety_identifier: str | None = None
    prompt_cache_retention: Any = None
    prompt_cache_options: Any = None
    service_tier: Literal["auto", "default"] | None = None


_SAMPLING = Sampling.__struct_fields__[len(ForStages.__struct_fields__) :]
_GENERATION = Generation.__struct_fields__[Generation.__struct_fields__.index("stop") :]
