"""vLLM-Omni's results, as chunks. A second run over the same tokens gives only what is new."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from omnistage.chunks import Audio, Chunk
from omnistage.engine import Usage
from omnistage.engines.vllm.chat.deltas import Deltas
from omnistage.engines.vllm.steps import Step, logprob_items, routed_experts

_SAMPLE_RATE = 24_000
"""What vLLM-Omni takes for a model that names none."""


class Diverged(Exception):
    """A stage gave other tokens than those that it was told to."""


class Cursor:
    """A place in a sequence that may be gone through again."""

    def __init__(self) -> None:
        self.place = self.furthest = 0

    def repeats(self, length: int) -> int:
        """Moves on, and says how many of these items have been passed before."""
        old = min(length, self.furthest - self.place)
        self.place += length
        self.furthest = max(self.furthest, self.place)
        return old


class Tokens:
    """All that one stage has sampled."""

    def __init__(self, ids: Sequence[int] = ()) -> None:
        self.ids, self.place = list(ids), 0

    def add(self, ids: Sequence[int]) -> int:
        """Returns how many of these it had."""
        old = self.ids[self.place : self.place + len(ids)]
        if old != list(ids[: len(old)]):
            raise Diverged
        self.ids += ids[len(old) :]
        self.place += len(ids)
        return len(old)


class Results:
    def __init__(
        self, stages: int, deltas: Callable[[Sequence[int]], Deltas] | None = None, top_logprobs: int = 0
    ) -> None:
        """`deltas` takes the prompt. Without it the text is only checked against the first stage's tokens."""
        self.tokens = [Tokens() for _ in range(stages)]
        self.finish_reason: str | None = None
        self.usage: Usage | None = None
        self.gives_experts = False
        self._make_deltas, self._top_logprobs = deltas, top_logprobs
        self._deltas: Deltas | None = None
        self._characters, self._samples = Cursor(), Cursor()
        self._pieces, self._rate = 0, _SAMPLE_RATE
        self._writes = False

    def begin_with(self, ids: Sequence[int]) -> None:
        """The tokens that the first stage is to write."""
        self.tokens[0], self._writes = Tokens(ids), True

    @property
    def has_audio(self) -> bool:
        return bool(self._samples.furthest)

    def rewind(self) -> None:
        if not self.has_audio:  # the speech may as well be another
            self.tokens[self._writes :] = [Tokens() for _ in self.tokens[self._writes :]]
        for tokens in self.tokens:
            tokens.place = 0
        self._characters.place = self._samples.place = self._pieces = 0

    def chunks(self, result: Any) -> Iterator[Chunk]:
        if result.final_output_type == "audio":
            yield from self._audio(result.multimodal_output or {})
        elif result.final_output_type == "text":
            for output in result.outputs:
                yield from self._text(output, result.prompt_token_ids or ())

    def _text(self, output: Any, prompt: Sequence[int]) -> list[Chunk]:
        self._writes = True
        old = self.tokens[0].add(output.token_ids)
        text, ids = output.text[self._characters.repeats(len(output.text)) :], output.token_ids[old:]
        if not self._make_deltas or self.finish_reason or not (text or ids or output.finish_reason):
            return []
        self._deltas = deltas = self._deltas or self._make_deltas(prompt)
        logprobs = logprob_items(ids, (output.logprobs or ())[old:], self._top_logprobs)
        chunks = deltas.chunks(Step(text, ids, output.finish_reason, logprobs))
        if output.finish_reason:
            self.finish_reason = deltas.finish_reason(output.finish_reason)
            self.usage = Usage(len(prompt), len(self.tokens[0].ids))
            chunks += [routed_experts(output)] if self.gives_experts else []
        return chunks

    def _audio(self, output: Any) -> Iterator[Audio]:
        self._rate = sample_rate_in(output) or self._rate
        pieces = output.get("audio") if "audio" in output else output.get("model_outputs")
        if isinstance(pieces, list):  # all so far
            pieces, self._pieces = pieces[self._pieces :], len(pieces)
        else:
            pieces = [] if pieces is None else [pieces]
        for samples in map(mono, pieces):
            if len(samples := samples[self._samples.repeats(len(samples)) :]):
                yield Audio(samples, self._rate)


def sample_rate_in(output: Any) -> int | None:
    rates = output.get("sr", output.get("audio_sample_rate"))
    return (
        int(rates[-1]) if rates is not None and (rates := torch.as_tensor(rates).flatten()).numel() else None
    )


def mono(piece: Any) -> Any:
    samples = torch.as_tensor(piece).float().squeeze()
    if samples.ndim == 2:  # stereo
        samples = samples.mean(0 if len(samples) == 2 else 1)
    return samples.reshape(-1).numpy()
