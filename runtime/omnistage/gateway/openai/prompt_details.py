"""What a language model tells of its prompt, for `return_token_ids`, `prompt_logprobs` and `echo`."""

from typing import Any

from msgspec import Struct, ValidationError, convert

from omnistage.chunks import Data
from omnistage.routing.failure import Failure


class PromptDetails(Struct):
    prompt_token_ids: list[int] | None = None
    prompt_text: str = ""
    prompt_logprobs: list[dict[str, Any]] | None = None
    """An item of OpenAI's `logprobs.content` for each token but the first, which nothing predicts."""
    first_token: str = ""
    routed_experts: str | None = None
    """A NumPy file in base64, of the answer's tokens too. It comes last, and alone."""

    @classmethod
    def of(cls, chunk: Data) -> "PromptDetails":
        try:
            return convert(chunk.json, cls)
        except ValidationError as error:
            raise Failure(502, f"the text stage's data on its prompt is malformed: {error}") from None

    def scores(self) -> list[dict[int, Any] | None] | None:
        """In vLLM's shape."""
        if self.prompt_logprobs is None:
            return None
        scored: list[dict[int, Any] | None] = [None]
        for item in self.prompt_logprobs:
            scored.append({each["token_id"]: _score(each) for each in (item, *item["top_logprobs"])})
        return scored


def _score(item: dict[str, Any]) -> dict[str, Any]:
    return {"logprob": item["logprob"], "rank": item.get("rank"), "decoded_token": item["token"]}
