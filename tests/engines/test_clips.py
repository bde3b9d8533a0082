import numpy as np
import pytest

from omnistage import Audio
from omnistage.engines.vllm.clips import Clips

RATE = 16_000


def tone(seconds, rate):
    return np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate).astype(np.float32) / 2


def cut(*chunks):
    clips = Clips(RATE, window_seconds=30)
    return [*(clip for chunk in chunks for clip in clips.feed(chunk)), *clips.finish()]


@pytest.mark.parametrize("pieces", [1, 37])
def test_a_long_recording_is_cut_in_its_pauses_and_nothing_is_lost(pieces):
    samples = tone(70, RATE)
    for second in (26, 53):
        samples[second * RATE : second * RATE + RATE // 2] = 0
    clips = cut(*(Audio(piece, RATE) for piece in np.array_split(samples, pieces)))
    assert [end // (RATE // 2) / 2 for end in np.cumsum([len(clip) for clip in clips])] == [26, 53, 70]
    assert np.array_equal(np.concatenate(clips), samples)


def test_chunks_are_resampled_without_seams():
    (clip,) = cut(*(Audio(piece, 44_100) for piece in np.array_split(tone(2, 44_100), 50)))
    np.testing.assert_allclose(clip[200:-200], tone(2, RATE)[200:-200], atol=1e-3)


def test_the_rate_may_change():
    (clip,) = cut(*(Audio(tone(1, rate), rate) for rate in (8_000, RATE, 48_000)))
    assert len(clip) == 3 * RATE


def test_no_samples_give_no_clip():
    assert cut(Audio([], 8_000)) == []


def test_samples_that_are_no_numbers_do_not_reach_the_model():
    assert cut(Audio([np.nan, np.inf, -7.0], RATE))[0].tolist() == [0, 1, -1]
