"""The parts that serve a stage's requests and control calls, once vLLM has started."""

from argparse import Namespace
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Protocol

from vllm.engine.protocol import EngineClient

from omnistage.chunks import Chunk
from omnistage.engine import Request
from omnistage.engines.vllm.adapters import Adapters
from omnistage.engines.vllm.admin.weights import Weights
from omnistage.engines.vllm.chat.prompts import Prompts
from omnistage.engines.vllm.chat.task import Chat
from omnistage.engines.vllm.descriptor import VllmSource
from omnistage.engines.vllm.disaggregation.encode import Encode
from omnistage.engines.vllm.disaggregation.ipc import IpcServer
from omnistage.engines.vllm.disaggregation.prefill import Prefill
from omnistage.engines.vllm.disaggregation.transfer_config import TransferConfig
from omnistage.engines.vllm.embedding import Embedding
from omnistage.engines.vllm.tokenizer import Tokenizer
from omnistage.engines.vllm.transcription.task import Transcription


class Task(Protocol):
    def generate(self, request: Request) -> AsyncGenerator[Chunk, None]: ...
    async def warm_up(self) -> None: ...


@dataclass
class Loaded:
    task: Task
    weights: Weights
    adapters: Adapters
    tokenizer: Tokenizer
    prompts: Prompts | None = None


def assemble(
    source: VllmSource, client: EngineClient, flags: Namespace, adapters: Adapters, ipc: IpcServer | None
) -> Loaded:
    weights, tokenizer = Weights(client, flags, adapters), Tokenizer(client)
    task: Task
    if source.task != "chat":
        task = Transcription(client) if source.task == "transcription" else Embedding(client, tokenizer)
        return Loaded(task, weights, adapters, tokenizer)
    prompts = Prompts(client, flags, adapters)
    transfer = TransferConfig(client.vllm_config, flags, ipc, lambda: weights.name) if ipc else None
    if transfer and source.role == "encode":
        task = Encode(client, prompts, transfer)
    elif transfer and source.role == "prefill":
        task = Prefill(client, prompts, transfer, source.min_prompt_tokens)
    else:
        task = Chat(client, flags, prompts, transfer)
    return Loaded(task, weights, adapters, tokenizer, prompts)
