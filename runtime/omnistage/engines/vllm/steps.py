"""What a sequence has grown by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

LEAST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


@dataclass
class Step:
    text: str
    token_ids: Sequence[int]
    finish_reason: str | None = None
    logprobs: Sequence[Mapping[str, Any]] = ()


def logprob_items(output: Any, top: int) -> list[dict[str, Any]]:
    """OpenAI's `logprobs.content` for one of vLLM's outputs."""
    items = []
    for token, candidates in zip(output.token_ids, output.logprobs or (), strict=False):
        likeliest = sorted(candidates.items(), key=lambda pair: -pair[1].logprob)[:top]
        items.append(_item(token, candidates[token]) | {"top_logprobs": [_item(*pair) for pair in likeliest]})
    return items


def _item(token: int, candidate: Any) -> dict[str, Any]:
    text = candidate.decoded_token or ""
    logprob = candidate.logprob if candidate.logprob > LEAST_LOGPROB else LEAST_LOGPROB
    return {"token": text, "token_id": token, "logprob": logprob, "bytes": [*text.encode(errors="replace")]}
