"""`role: prefill`: a prompt in, its KV cache out."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

import numpy as np
from vllm import envs
from vllm.engine.protocol import EngineClient
from vllm.sampling_params import SamplingParams

from omnistage.chunks import Chunk, Tensors
from omnistage.engine import Request
from omnistage.engines.vllm.chat.prompts import Prompt, Prompts
from omnistage.engines.vllm.disaggregation.handover import Handover
from omnistage.engines.vllm.disaggregation.headers import FIRST_BLOCK, Prefilled, as_chunk
from omnistage.engines.vllm.disaggregation.transfer_config import CALL_SECONDS, TransferConfig
from omnistage.engines.vllm.tokens import stream_tokens
from omnistage.engines.vllm.warm_up import WARM_UP, warm_up
from omnistage.transport.devices import PIECE_BYTES


class Prefill:
    def __init__(
        self, client: EngineClient, prompts: Prompts, transfer_config: TransferConfig, least_tokens: int
    ) -> None:
        self._client, self._transfer_config = client, transfer_config
        self._prompts, self._least_tokens = prompts, least_tokens

    async def warm_up(self) -> None:
        await warm_up(self.generate)

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        transfer_config, prompt = self._transfer_config, await self._prompts.read(request)
        is_short = len(prompt.ids) < self._least_tokens and request.id != WARM_UP
        if is_short or "prompt_logprobs" in prompt.settings:
            return
        counts = prompt.inputs.counts
        header = partial(
            Prefilled,
            transfer_config.signature,
            transfer_config.weights(),
            prompt.digest(),
            counts.total(),
            sources=dict(counts),
        )
        if not transfer_config.streams_blocks:
            yield as_chunk(header(params=await self._compute_for_another_connector(prompt, request.id)))
            return
        # The decode stage computes the last token, as it must to sample the next.
        if not (tokens := len(prompt.ids) - 1):
            return
        with transfer_config.ipc.expect() as calls:
            await self._compute(prompt, request.id, {"transfer_id": calls.transfer_id, "tokens": tokens})
            async with asyncio.timeout(CALL_SECONDS):
                lines = await calls.first(transfer_config.ranks)
            blocks = lines[0].handshake.shape[0]
            step = max(1, PIECE_BYTES // sum(line.handshake.shape[1] for line in lines))
            yield as_chunk(header(tokens, [line.handshake.layout for line in lines], chunk_blocks=step))
            for offset, start in enumerate(range(0, blocks, step), 1):
                if offset >= request.wanted_from:
                    stop = min(start + step, blocks)
                    rows = await asyncio.gather(*(line.fetch_blocks(start, stop) for line in lines))
                    by_rank = {str(line.handshake.rank): some for line, some in zip(lines, rows, strict=True)}
                    yield Tensors(by_rank | {FIRST_BLOCK: np.array(start)})

    async def _compute(self, prompt: Prompt, name: str, params: dict[str, Any] | None) -> dict[str, Any]:
        sampling = SamplingParams(max_tokens=1, temperature=0, detokenize=False)
        async with Handover(self._transfer_config, prompt) as handover:
            sampling.extra_args = (handover.begin() or {}) | {"kv_transfer_params": params}
            results = stream_tokens(self._client, prompt.input, sampling, name, lora_request=prompt.adapter)
            async with aclosing(results):
                last = [result async for result in results][-1]
        return last.kv_transfer_params or {}

    async def _compute_for_another_connector(self, prompt: Prompt, name: str) -> dict[str, Any]:
        """What the proxies in vLLM's examples do. NIXL answers with its parameters; Mooncake is told them."""
        transfer = {"transfer_id": uuid.uuid4().hex}
        asked = transfer | {"do_remote_decode": True, "do_remote_prefill": False}
        # Nobody would fetch the warm-up's blocks, and they would be held until they time out.
        if answered := await self._compute(prompt, name, None if name == WARM_UP else asked):
            return answered
        return transfer | {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "remote_engine_id": self._transfer_config.transfer.engine_id,
            "remote_bootstrap_addr": f"http://{os.environ['VLLM_HOST_IP']}:{envs.VLLM_MOONCAKE_BOOTSTRAP_PORT}",
        }
