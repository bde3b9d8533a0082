"""A recording of any length and rate, as clips that fit a speech model's window."""

import numpy as np
import soxr
from numpy.typing import NDArray

from omnistage.chunks import Audio

Samples = NDArray[np.float32]

SEARCHED_SHARE = 0.2
"""How much of a window's end is searched for a pause."""
PAUSE_SECONDS = 0.2


class Clips:
    """Holds one window and one chunk at most, however long the recording is."""

    def __init__(self, sample_rate: int, window_seconds: float) -> None:
        self._rate, self._window = sample_rate, int(sample_rate * window_seconds)
        self._pieces: list[Samples] = []
        self._held = 0
        self._source_rate = sample_rate
        self._resampler: soxr.ResampleStream | None = None

    def feed(self, audio: Audio) -> list[Samples]:
        if audio.sample_rate != self._source_rate:
            self._drain_resampler()
            self._source_rate = audio.sample_rate
            if audio.sample_rate != self._rate:
                self._resampler = soxr.ResampleStream(audio.sample_rate, self._rate, 1)
        samples = np.clip(np.nan_to_num(audio.samples), -1, 1)
        self._hold(self._resampler.resample_chunk(samples) if self._resampler else samples)
        return self._whole_clips()

    def finish(self) -> list[Samples]:
        self._drain_resampler()
        clips = self._whole_clips()
        return [*clips, np.concatenate(self._pieces)] if self._held else clips

    def _hold(self, samples: Samples) -> None:
        if len(samples):
            self._pieces.append(samples)
            self._held += len(samples)

    def _drain_resampler(self) -> None:
        if self._resampler:
            self._hold(self._resampler.resample_chunk(np.zeros(0, np.float32), last=True))
            self._resampler = None

    def _whole_clips(self) -> list[Samples]:
        if self._held <= self._window:
            return []
        clips, rest = [], np.concatenate(self._pieces)
        while len(rest) > self._window:
            cut = self._quietest(rest[: self._window])
            clips.append(rest[:cut])
            rest = rest[cut:]
        self._pieces, self._held = [rest], len(rest)
        return clips

    def _quietest(self, window: Samples) -> int:
        start = int(len(window) * (1 - SEARCHED_SHARE))
        energy = np.cumsum(np.square(window[start:], dtype=np.float64))
        pause = min(int(self._rate * PAUSE_SECONDS), len(energy) // 2)
        return start + int(np.argmin(energy[pause:] - energy[:-pause])) + pause // 2
