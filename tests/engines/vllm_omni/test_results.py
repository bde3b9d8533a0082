"""What a client gets of a second run over the same tokens."""

import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from omnistage import Audio
from omnistage.engines.vllm.chat.deltas import Deltas

pytestmark = pytest.mark.slow

WORDS = [f"w{number} " for number in range(20)]
SAMPLES = np.arange(200, dtype=np.float32)


@pytest.fixture
def module():
    from omnistage.engines.vllm_omni.orchestrator import results

    return results


def text(start, stop, shift=0):
    ids, reason = list(range(start + shift, stop + shift)), "stop" if stop == len(WORDS) else None
    output = SimpleNamespace(
        text="".join(WORDS[start:stop]), token_ids=ids, finish_reason=reason, logprobs=None
    )
    return SimpleNamespace(final_output_type="text", outputs=[output], prompt_token_ids=[7] * 3)


def run(dice):
    """The whole answer, cut in other places each time."""
    cuts = [0, *sorted(dice.sample(range(1, len(WORDS)), 6)), len(WORDS)]
    for start, stop, piece in zip(
        cuts, cuts[1:], np.split(SAMPLES, sorted(dice.sample(range(200), 6))), strict=False
    ):
        yield text(start, stop)
        yield SimpleNamespace(final_output_type="audio", multimodal_output={"audio": piece})


@pytest.mark.parametrize("seed", range(40))
def test_each_word_and_sample_comes_once(module, seed):
    dice, results = random.Random(seed), module.Results(3, partial(Deltas, None, None))
    chunks = [chunk for result in [*run(dice)][: dice.randrange(15)] for chunk in results.chunks(result)]
    results.rewind()
    chunks += [chunk for result in run(dice) for chunk in results.chunks(result)]
    texts = [chunk for chunk in chunks if not isinstance(chunk, Audio)]
    assert "".join(chunk.text for chunk in texts) == "".join(WORDS)
    assert [token for chunk in texts for token in chunk.token_ids] == list(range(len(WORDS)))
    assert np.array_equal(np.concatenate([c.samples for c in chunks if isinstance(c, Audio)]), SAMPLES)
    assert (results.finish_reason, results.usage.completion_tokens) == ("stop", len(WORDS))


def test_a_text_that_is_to_be_spoken_is_kept_for_the_second_run(module):
    (results := module.Results(3)).begin_with([1, 2])
    results.tokens[1].add([9])
    results.rewind()
    assert [tokens.ids for tokens in results.tokens] == [[1, 2], [], []]


def test_other_tokens_are_never_spliced_on(module):
    results = module.Results(1, partial(Deltas, None, None))
    list(results.chunks(text(0, 5)))
    results.rewind()
    with pytest.raises(module.Diverged):
        list(results.chunks(text(0, 8, shift=1)))
