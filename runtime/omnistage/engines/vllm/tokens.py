"""One sequence's way through the engine."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cache
from typing import Any

from vllm.engine.protocol import EngineClient
from vllm.inputs import EngineInput
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from omnistage.engines.vllm.faults import blaming
from omnistage.engines.vllm.settings import CHAT


@cache
def keep_routed_experts() -> None:
    """They come with the last step, and vLLM drops them where it joins that to others for a slow reader."""
    add = RequestOutput.add

    def add_with_experts(joined: RequestOutput, following: RequestOutput, aggregate: bool) -> None:
        add(joined, following, aggregate)
        joined.outputs[0].routed_experts = following.outputs[0].routed_experts

    RequestOutput.add = add_with_experts


async def stream_tokens(
    client: EngineClient,
    prompt: EngineInput,
    sampling: SamplingParams,
    request_id: str,
    *,
    suspect: str | None = None,
    **options: Any,
) -> AsyncGenerator[RequestOutput, None]:
    """Closing or cancelling this aborts the sequence. An answer that the engine cut short raises.

    `suspect` is the setting to blame for a refusal that names none.
    """
    with blaming(CHAT, suspect):
        async with aclosing(client.generate(prompt, sampling, request_id, **options)) as results:
            async for result in results:
                if (reason := result.outputs[0].finish_reason) in ("abort", "error"):
                    raise RuntimeError(f"vLLM ended the request early, with the reason {reason!r}")
                yield result
