"""Going on from the tokens that a lost replica had sent."""

from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from omnistage.chunks import Chunk, Reasoning, Text
from omnistage.engines.vllm.steps import Step
from omnistage.sampling import EXPERTS_START


def is_restorable(settings: Mapping[str, Any]) -> bool:
    """Sent tokens become part of the prompt, which grammars, seeds, bad words and two penalties ignore."""
    return not (
        settings.get("presence_penalty")
        or settings.get("frequency_penalty")
        or settings.get("bad_words")
        or EXPERTS_START in settings
        or settings.get("structured_outputs")
        or settings.get("response_format") not in (None, {"type": "text"})
        or (settings.get("tools") and settings.get("tool_choice") != "none")
        or (settings.get("seed") is not None and settings.get("temperature") != 0)
    )


class Resumption:
    """Reads the old tokens and the new as one answer, so that a stop string or a character can span both."""

    def __init__(self, sent: Sequence[Any], prompt_ids: list[int], sampling: Any, tokenizer: Any) -> None:
        """`sampling` is for the whole answer, and knows the model's end tokens."""
        from vllm.v1.engine.detokenizer import IncrementalDetokenizer

        self.ids = [token for chunk in sent for token in chunk.token_ids]
        self._sampling = sampling
        self._sent = {
            kind: "".join(chunk.text for chunk in sent if isinstance(chunk, kind))
            for kind in (Reasoning, Text)
        }
        self._ends = {sampling.eos_token_id, *(sampling.stop_token_ids or ())}
        self._count = 0
        request = SimpleNamespace(
            request_id="resumed", prompt_token_ids=prompt_ids, prompt_embeds=None, sampling_params=sampling
        )
        self._text = IncrementalDetokenizer.from_new_request(
            tokenizer if sampling.detokenize else None, request
        )

    def remaining(self) -> Any:
        """The sampling parameters for what is left. Stop strings are looked for here."""
        sampling = self._sampling.clone()
        sampling.max_tokens -= len(self.ids)
        sampling.min_tokens = max(0, sampling.min_tokens - len(self.ids))
        sampling.stop, sampling.output_text_buffer_length = [], 0
        return sampling

    def read(self, step: Step) -> Step:
        """The step with its text and its finish reason, cut where the answer ends."""
        reason, taken = None, 0
        for token in step.token_ids:
            taken, self._count = taken + 1, self._count + 1
            if self._text.update([token], token in self._ends) is not None or token in self._ends:
                reason = "stop"
            elif self._count >= self._sampling.max_tokens:
                reason = "length"
            if reason:
                break
        reason = reason or step.finish_reason
        text = self._text.get_next_output_text(reason is not None, True)
        return Step(text, step.token_ids[:taken], reason, step.logprobs[:taken])

    def unsent(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        """Without the text that was sent already, which a parser may give later than it did then."""
        news: list[Chunk] = []
        for chunk in chunks:
            if isinstance(chunk, Reasoning | Text):
                sent = self._sent[type(chunk)]
                if not (sent.startswith(chunk.text) or chunk.text.startswith(sent)):
                    raise RuntimeError("the lost replica's tokens do not give the text that it sent")
                self._sent[type(chunk)], chunk.text = sent[len(chunk.text) :], chunk.text[len(sent) :]
                if not chunk.text and not chunk.token_ids:
                    continue
            news.append(chunk)
        return news
