"""`role: encode`: pictures in, their embeddings out."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

import numpy as np
import torch
from vllm.engine.protocol import EngineClient
from vllm.sampling_params import SamplingParams

from omnistage.chunks import Chunk, Image, Tensors
from omnistage.engine import Request
from omnistage.engines.vllm.chat.prompts import Prompts
from omnistage.engines.vllm.disaggregation.headers import Encoded, as_chunk
from omnistage.engines.vllm.disaggregation.transfer_config import CALL_SECONDS, TransferConfig
from omnistage.engines.vllm.tokens import stream_tokens
from omnistage.engines.vllm.warm_up import WARM_UP, OneChunk
from omnistage.spec.base import REQUEST


class Encode:
    def __init__(self, client: EngineClient, prompts: Prompts, transfer_config: TransferConfig) -> None:
        self._client, self._transfer_config = client, transfer_config
        self._prompts = prompts

    async def warm_up(self) -> None:
        picture = Image(np.zeros((64, 256, 3), np.uint8), source=REQUEST)
        async for _ in self.generate(Request(id=WARM_UP, input=OneChunk(picture))):
            pass

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        # A picture's embeddings depend on no other part of the request.
        transfer_config, prompt = (
            self._transfer_config,
            await self._prompts.read(Request(id=request.id, input=request.input)),
        )
        if not (pictures := set(prompt.picture_hashes)):
            return
        with transfer_config.ipc.expect() as calls:
            arguments = {"ec_transfer_params": {"transfer_id": calls.transfer_id}}
            sampling = SamplingParams(max_tokens=1, temperature=0, detokenize=False, extra_args=arguments)
            async with aclosing(stream_tokens(self._client, prompt.input, sampling, request.id)) as results:
                async for _ in results:
                    pass
            async with asyncio.timeout(CALL_SECONDS):
                lines = await calls.first(len(pictures))
            yield as_chunk(Encoded(transfer_config.encoder_signature, transfer_config.weights()))
            for line in lines:
                values = await line.receive(*line.handshake.shape)
                yield Tensors({line.handshake.name: torch.from_numpy(values).view(transfer_config.dtype)})
