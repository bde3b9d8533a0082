"""Tells a talker and its decoder how much speech their work has made, which neither can know."""

from collections import Counter
from collections.abc import Callable, Sequence

from omnistage.chunks import Tensors
from omnistage.engines.vllm_omni import messages


class Progress:
    """Of one run."""

    post: Callable[[int, Tensors], None]

    def __init__(self, speakers: Sequence[int], seconds_a_token: list[float]) -> None:
        """The last of the `speakers` gives the audio. All runs share `seconds_a_token`, and learn it."""
        self.tokens: Counter[int] = Counter()
        self._speakers, self._seconds_a_token = speakers, seconds_a_token
        self._told: Counter[int] = Counter()
        self._seconds = 0.0

    def on_speech(self, seconds: float) -> None:
        self._seconds += seconds
        for stage in self._speakers:
            made = seconds
            if stage != self._speakers[-1] and (tokens := self.tokens[stage]):
                # A talker is ahead of the audio, so the highest ratio so far is the nearest.
                self._seconds_a_token[stage] = max(self._seconds_a_token[stage], self._seconds / tokens)
                made = (tokens - self._told[stage]) * self._seconds_a_token[stage]
                self._told[stage] = tokens
            if made:
                self.post(stage, messages.order("spoke", [repr(made).encode()]))
