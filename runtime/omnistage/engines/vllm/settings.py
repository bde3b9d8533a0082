"""The settings that each task honours, and the limits that vLLM leaves unchecked."""

import math
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta

from omnistage.engine import RequestError
from omnistage.sampling import (
    CHAT_SETTINGS,
    EXPERTS_START,
    RANGES,
    SAMPLING_SETTINGS,
    TRANSCRIPTION_SETTINGS,
    Count,
    Natural,
    for_vllm,
    within,
)

OWN = {"adapter", "detokenize", "prompt", "prompt_logprobs", "return_token_ids", EXPERTS_START}
"""Those of a chat that we see to ourselves."""
SAMPLING, CHAT = SAMPLING_SETTINGS, CHAT_SETTINGS | OWN
TRANSCRIPTION = TRANSCRIPTION_SETTINGS
SWITCHES = (
    "add_generation_prompt",
    "add_special_tokens",
    "continue_final_message",
    "detokenize",
    "logprobs",
    "parallel_tool_calls",
    "return_token_ids",
    "timestamps",
)

_RANGES = {
    **RANGES,
    **dict.fromkeys(("top_logprobs", "prompt_logprobs"), Annotated[int, Meta(ge=0, le=2**15)]),
    "dimensions": Count,
    EXPERTS_START: Natural,
    "task": Literal["transcribe", "translate"],
    "truncate_prompt_tokens": Annotated[int, Meta(ge=-1, le=2**31)],
}
# With these a client would run a template of its own, or change what the renderer returns.
RESERVED_TEMPLATE_KWARGS = (
    *("chat_template", "conversation", "model_config", "tokenize", "tokenizer"),
    *("return_assistant_tokens_mask", "return_dict", "return_tensors"),
)


def checked_settings(params: Mapping[str, Any], honoured: Collection[str]) -> dict[str, Any]:
    settings = {name: value for name, value in params.items() if value is not None}
    for name, value in settings.items():
        if name not in honoured:
            raise RequestError(
                f"{name} is not a setting of this stage, which takes {', '.join(sorted(honoured))}",
                param=name,
                code="unsupported_parameter",
            )
        if name in SWITCHES and not isinstance(value, bool):
            raise RequestError(f"{name} must be true or false", param=name)
        if name in _RANGES:
            within(name, value, _RANGES[name])
    bias = settings.get("logit_bias", {})
    if not isinstance(bias, Mapping) or not all(map(_is_number, bias.values())):
        raise RequestError("logit_bias must map token ids to numbers", param="logit_bias")
    prompt = settings.get("prompt", "")
    if not isinstance(prompt, str) and not (isinstance(prompt, list) and all(type(n) is int for n in prompt)):
        raise RequestError("prompt must be a string, or a list of token ids", param="prompt")
    tools = settings.get("tools", [])
    if not isinstance(tools, list) or not all(map(_is_function, tools)):
        raise RequestError("tools must be a list of functions, each with a name", param="tools")
    for name in ("response_format", "structured_outputs"):
        if not isinstance(settings.get(name, {}), Mapping):
            raise RequestError(f"{name} must be an object", param=name)
    kwargs = settings.get("chat_template_kwargs")
    for name in RESERVED_TEMPLATE_KWARGS:
        if isinstance(kwargs, Mapping) and name in kwargs:
            raise RequestError(f"chat_template_kwargs cannot set {name}", param="chat_template_kwargs")
    return for_vllm(settings)


def grammar_setting(settings: Mapping[str, Any]) -> str | None:
    """vLLM's complaints about a grammar do not say which setting it came from."""
    return next(
        (name for name in ("structured_outputs", "response_format", "tools") if name in settings), None
    )


def _is_function(tool: Any) -> bool:
    return (
        isinstance(tool, Mapping) and isinstance(tool.get("function"), Mapping) and "name" in tool["function"]
    )


def _is_number(value: Any) -> bool:
    return type(value) is int or (isinstance(value, float) and math.isfinite(value))
