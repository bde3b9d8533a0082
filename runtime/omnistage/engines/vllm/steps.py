"""What a sequence has grown by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omnistage.chunks import Data

LEAST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


@dataclass
class Step:
    text: str
    token_ids: Sequence[int]
    finish_reason: str | None = None
    logprobs: Sequence[Mapping[str, Any]] = ()


def routed_experts(output: Any) -> Data:
    """Of a sequence's last output."""
    from vllm.utils.serial_utils import numpy2base64

    if output.routed_experts is None:
        raise RuntimeError("the engine gave no routed experts")
    return Data({"routed_experts": numpy2base64(output.routed_experts)})


def logprob_items(tokens: Sequence[int], scores: Any, top: int, ranked: bool = False) -> list[dict[str, Any]]:
    """OpenAI's `logprobs.content`, from vLLM's candidates for each token."""

    def item(token: int, candidate: Any) -> dict[str, Any]:
        text = candidate.decoded_token or ""
        logprob = candidate.logprob if candidate.logprob > LEAST_LOGPROB else LEAST_LOGPROB
        fields = {"token": text, "token_id": token, "logprob": logprob}
        return fields | ({"rank": candidate.rank} if ranked else {"bytes": [*text.encode(errors="replace")]})

    items = []
    for token, candidates in zip(tokens, scores or (), strict=False):
        likeliest = sorted(candidates.items(), key=lambda pair: -pair[1].logprob)[:top]
        items.append(item(token, candidates[token]) | {"top_logprobs": [item(*pair) for pair in likeliest]})
    return items
