"""A language model's output as chunks. Every token rides on exactly one of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from omnistage.chunks import Chunk, Reasoning, Text, ToolCall
from omnistage.engines.vllm.steps import Step


class Deltas:
    def __init__(self, parser: Any, chat: Any, prompt_ids: Sequence[int], *, eager: bool = False) -> None:
        """`parser` is vLLM's for this request, or None. `eager`: tokens do not wait for text to ride on."""
        self._parser, self._chat, self._prompt_ids, self._eager = parser, chat, list(prompt_ids), eager
        self._unsent: list[int] = []
        self._logprobs: list[Mapping[str, Any]] = []
        self.called_tools = False

    def chunks(self, step: Step) -> list[Chunk]:
        finished = step.finish_reason is not None
        reasoning, text, calls = self._parse(step.text, step.token_ids, finished)
        # A token has no text yet while it is half a character, or may be the start of a stop string.
        self._unsent += step.token_ids
        self._logprobs += step.logprobs
        words: list[Reasoning | Text] = [Reasoning(reasoning)] if reasoning else []
        if text or (self._unsent and not words and (finished or calls or self._eager)):
            words.append(Text(text, logprobs=self._logprobs))
        if words:
            # On the first, so that wherever a stream is cut, its tokens account for all of its text.
            words[0].token_ids, self._unsent, self._logprobs = self._unsent, [], []
        return [*words, *calls]

    def finish_reason(self, engines: str) -> str:
        """As OpenAI has it: a call of a function that the request named ends with `stop`."""
        chosen = self.called_tools and isinstance(self._chat.tool_choice, str)
        return "length" if engines == "length" else "tool_calls" if chosen else "stop"

    def skip(self, step: Step) -> list[Chunk]:
        """The text of a step whose tokens have been sent."""
        reasoning, text, _ = self._parse(step.text, step.token_ids, step.finish_reason is not None)
        return [Reasoning(reasoning), Text(text)]

    def _parse(self, text: str, token_ids: Sequence[int], finished: bool) -> tuple[str, str, list[ToolCall]]:
        if self._parser is None:
            return "", text, []
        delta = self._parser.parse_delta(
            text, list(token_ids), self._chat, prompt_token_ids=self._prompt_ids, finished=finished
        )
        if delta is None:
            return "", "", []
        calls = [
            ToolCall(call.function.name or "", call.function.arguments or "", call.id or "", call.index)
            for call in delta.tool_calls or ()
            if call.function and (call.index == 0 or self._chat.parallel_tool_calls is not False)
        ]
        self.called_tools |= bool(calls)
        return delta.reasoning or "", delta.content or "", calls
