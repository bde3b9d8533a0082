"""A language model's output as chunks. Every token rides on exactly one of them."""

from collections.abc import Sequence
from typing import Any

from omnistage.chunks import Chunk, Reasoning, Text


class Deltas:
    def __init__(self, parser: Any, chat: Any, prompt_ids: Sequence[int]) -> None:
        """`parser` is vLLM's for this request, or None; `chat` is the request as vLLM types it."""
        self._parser, self._chat, self._prompt_ids = parser, chat, list(prompt_ids)
        self._unsent: list[int] = []

    def chunks(self, text: str, token_ids: Sequence[int], *, finished: bool) -> list[Chunk]:
        reasoning = ""
        if self._parser is not None:
            delta = self._parser.parse_delta(
                text, list(token_ids), self._chat, prompt_token_ids=self._prompt_ids, finished=finished
            )
            reasoning, text = (delta.reasoning or "", delta.content or "") if delta else ("", "")
        # A token has no text yet while it is half a character, or may be the start of a stop string.
        self._unsent += token_ids
        chunks: list[Reasoning | Text] = [Reasoning(reasoning)] if reasoning else []
        if text or (finished and self._unsent and not chunks):
            chunks.append(Text(text))
        if chunks:
            chunks[-1].token_ids, self._unsent = self._unsent, []
        return list(chunks)
