"""`task: embedding`: a vector for each text."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from vllm.engine.protocol import EngineClient
from vllm.inputs import tokens_input
from vllm.pooling_params import PoolingParams

from omnistage.chunks import Chunk, Data, Text
from omnistage.engine import Request, RequestError, Usage
from omnistage.engines.texts import texts_in
from omnistage.engines.vllm.faults import blaming
from omnistage.engines.vllm.settings import checked_settings
from omnistage.engines.vllm.tokenizer import Tokenizer
from omnistage.engines.vllm.warm_up import WARM_UP, OneChunk
from omnistage.sampling import EMBEDDING_SETTINGS
from omnistage.spec.base import REQUEST


class Embedding:
    def __init__(self, client: EngineClient, tokenizer: Tokenizer) -> None:
        self._client, self._tokenizer = client, tokenizer
        self._context: int = client.model_config.max_model_len

    async def warm_up(self) -> None:
        async for _ in self.generate(Request(id=WARM_UP, input=OneChunk(Text("Hello", source=REQUEST)))):
            pass

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        settings, tokens = checked_settings(request.params, EMBEDDING_SETTINGS), 0
        async for text in texts_in(request.input):
            ids = await self._ids(text, settings)
            pooling = PoolingParams(task="embed", dimensions=settings.get("dimensions"))
            with blaming(EMBEDDING_SETTINGS, "dimensions" if "dimensions" in settings else "input"):
                async with aclosing(self._client.encode(tokens_input(ids), pooling, request.id)) as results:
                    last = [result async for result in results][-1]
            tokens += len(ids)
            yield Data(last.outputs.data.float().tolist())
        request.finish(usage=Usage(tokens))

    async def _ids(self, text: str | list[int], settings: dict[str, Any]) -> list[int]:
        kept = settings.get("truncate_prompt_tokens")
        kept = self._context if kept == -1 else kept
        if kept is not None and not 0 < kept <= self._context:
            message = f"truncate_prompt_tokens must leave from 1 to {self._context} tokens"
            raise RequestError(message, param="truncate_prompt_tokens")
        most = kept or self._context + 1
        if isinstance(text, str):
            ids = await self._tokenizer.encode(text, settings.get("add_special_tokens", True), most)
        else:
            ids = self._tokenizer.checked(text[:most], "input")
        if not ids:
            raise RequestError("the input is empty", param="input")
        if len(ids) > self._context:
            raise RequestError(
                f"an input is longer than the model's {self._context} tokens: "
                "split it, or set `truncate_prompt_tokens`",
                param="input",
                code="context_length_exceeded",
            )
        return ids
