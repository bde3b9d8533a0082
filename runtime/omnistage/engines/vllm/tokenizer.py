"""Text to token ids and back, whether or not it would fit the model's context."""

from typing import Any

from vllm.engine.protocol import EngineClient
from vllm.renderers import TokenizeParams

from omnistage.engine import RequestError
from omnistage.engines.vllm.faults import blaming


class Tokenizer:
    def __init__(self, client: EngineClient) -> None:
        self._renderer, self._model = client.renderer, client.model_config
        self._tokenizer = client.renderer.get_tokenizer()

    async def encode(self, text: str, add_special_tokens: bool, most: int | None = None) -> list[int]:
        """Keeps the `most` at its start, and its special tokens."""
        limits = TokenizeParams(
            max_total_tokens=None,
            add_special_tokens=add_special_tokens,
            truncate_prompt_tokens=most,
            do_lower_case=(self._model.encoder_config or {}).get("do_lower_case", False),
        )
        with blaming((), "prompt"):
            (rendered,) = await self._renderer.render_cmpl_async([{"prompt": text}], limits)
        return list(rendered["prompt_token_ids"])

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(self.checked(ids, "tokens")))

    def checked(self, ids: list[int], param: str) -> list[int]:
        if not all(type(token) is int and 0 <= token < self._model.get_vocab_size() for token in ids):
            message = f"token ids are this model's own, from 0 to {self._model.get_vocab_size() - 1}"
            raise RequestError(message, param=param)
        return list(ids)

    def describe(self, ids: list[int], with_pieces: bool) -> dict[str, Any]:
        """As vLLM's /tokenize does."""
        return {
            "count": len(ids),
            "max_model_len": self._model.max_model_len,
            "tokens": ids,
            "token_strs": self._tokenizer.convert_ids_to_tokens(ids) if with_pieces else None,
        }
