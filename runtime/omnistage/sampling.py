"""The ranges of sampling settings, for every API and engine.

Past some of them a value overflows inside vLLM's process, and fails every request in its batch.
"""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, ValidationError, convert

from omnistage.engine import RequestError

Count = Annotated[int, Meta(ge=1, le=2**31)]
Natural = Annotated[int, Meta(ge=0, le=2**31)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
Share = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=1e-3, le=1e3)]
Bias = Annotated[float, Meta(ge=-100, le=100)]

RANGES: Mapping[str, Any] = {
    "temperature": Temperature,
    "top_p": Share,
    "top_k": TopK,
    "min_p": Share,
    "seed": Seed,
    "frequency_penalty": Penalty,
    "presence_penalty": Penalty,
    "repetition_penalty": RepetitionPenalty,
    "max_tokens": Count,
    "min_tokens": Natural,
}
_LEAST_TOP_P = 1e-6
SAMPLING_SETTINGS = frozenset(RANGES) - {"min_tokens"}
TRANSCRIPTION_SETTINGS = SAMPLING_SETTINGS | {"language", "prompt", "task", "timestamps"}
EMBEDDING_SETTINGS = frozenset(["add_special_tokens", "dimensions", "truncate_prompt_tokens"])
EXPERTS_START = "routed_experts_prompt_start"
"""A stage that gets it yields its routed experts last, as `Data`."""
CHAT_SETTINGS = SAMPLING_SETTINGS | {
    "add_generation_prompt",
    "bad_words",
    "cache_salt",
    "chat_template_kwargs",
    "continue_final_message",
    "ignore_eos",
    "include_stop_str_in_output",
    "logit_bias",
    "logprobs",
    "min_tokens",
    "parallel_tool_calls",
    "prompt",
    "reasoning_effort",
    "response_format",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "stop",
    "stop_token_ids",
    "structured_outputs",
    "tool_choice",
    "tools",
    "top_logprobs",
    "truncate_prompt_tokens",
}
"""What a gateway can send to a language model."""


def within(name: str, value: Any, range_: Any) -> Any:
    """Raises `RequestError`."""
    try:
        return convert(value, range_)
    except ValidationError as error:
        raise RequestError(f"{name}: {error}", param=name, code="invalid_value") from None


def for_vllm(settings: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI takes `top_p: 0` for the likeliest token. vLLM refuses it, but does that for a small one."""
    return {name: max(value, _LEAST_TOP_P) if name == "top_p" else value for name, value in settings.items()}
