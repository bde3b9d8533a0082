"""The settings that each task honours, and the limits that vLLM leaves unchecked."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from omnistage.engine import RequestError

SAMPLING = frozenset(
    {
        "frequency_penalty",
        "max_tokens",
        "min_p",
        "presence_penalty",
        "repetition_penalty",
        "seed",
        "temperature",
        "top_k",
        "top_p",
    }
)
CHAT = SAMPLING | {
    "chat_template_kwargs",
    "ignore_eos",
    "include_stop_str_in_output",
    "logit_bias",
    "min_tokens",
    "reasoning_effort",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "stop",
    "stop_token_ids",
}
TRANSCRIPTION = SAMPLING | {"language", "prompt"}

# Past these a value overflows inside the engine's process, and fails every request in its batch.
RANGES: Mapping[str, tuple[float, float]] = {
    "repetition_penalty": (1e-3, 1e3),
    "seed": (-(2**63), 2**63 - 1),
    "top_k": (-1, 2**31 - 1),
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
        if name in SAMPLING and not _is_number(value):
            raise RequestError(f"{name} must be a number", param=name)
        if name in RANGES and not RANGES[name][0] <= value <= RANGES[name][1]:
            raise RequestError(f"{name} must be from {RANGES[name][0]} to {RANGES[name][1]}", param=name)
    bias = settings.get("logit_bias", {})
    if not isinstance(bias, Mapping) or not all(map(_is_number, bias.values())):
        raise RequestError("logit_bias must map token ids to numbers", param="logit_bias")
    kwargs = settings.get("chat_template_kwargs")
    for name in RESERVED_TEMPLATE_KWARGS:
        if isinstance(kwargs, Mapping) and name in kwargs:
            raise RequestError(f"chat_template_kwargs cannot set {name}", param="chat_template_kwargs")
    return settings


def _is_number(value: Any) -> bool:
    return type(value) is int or (isinstance(value, float) and math.isfinite(value))
