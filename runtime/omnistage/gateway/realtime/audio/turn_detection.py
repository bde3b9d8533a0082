"""The input audio buffer, and where a turn starts and stops in it. Its clock is the audio, never the wall."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from omnistage.chunks import Audio
from omnistage.gateway.realtime.audio.formats import Format, as_audio
from omnistage.gateway.realtime.audio.voice_activity import FRAME_MS, VoiceActivity
from omnistage.gateway.realtime.settings import TurnDetection
from omnistage.gateway.server.errors import invalid

MAX_TURN_MS = 300_000
_MIN_TURN_MS = 100
_KEPT_SILENCE_MS = 30_000
"""Before any speech is found, for a client that commits by itself all the same."""
_FRAMES_TO_START = 3
_HYSTERESIS = 0.7
"""Speech goes on until its probability falls below this share of the threshold."""
_SILENCE_MS = {"low": 1200, "medium": 600, "auto": 600, "high": 350}
"""What `semantic_vad` starts from. It waits up to twice as long for a speaker who makes long pauses."""
_CUT_OFF_MS = 700
"""Speech this soon after a turn's end shows that the turn was not over."""
_PAUSE_MS = 4 * FRAME_MS
"""After this much silence the turn may be over, and work on it can begin."""
_LONGEST_PAUSED_MS = 30_000
"""A longer turn is not heard again at each of its pauses."""


@dataclass
class Paused:
    audio: Audio


class Resumed:
    pass


@dataclass
class Started:
    ms: int


@dataclass
class Stopped:
    ms: int
    audio: Audio


Change = Started | Paused | Resumed | Stopped


class InputBuffer:
    def __init__(self) -> None:
        self.speaking = self._is_paused = False
        self._format = Format()
        self._rules: TurnDetection | None = None
        self._activity: VoiceActivity | None = None
        self._pcm = bytearray()
        self._half_sample = b""
        self._start_ms = self._judged_ms = self._speech_ms = 0
        self._speech_frames = 0
        self._ended_ms: int | None = None
        self._pauses: deque[int] = deque(maxlen=8)
        """The speaker's last ones within a turn."""

    @property
    def now_ms(self) -> int:
        return self._start_ms + self._ms

    @property
    def size(self) -> int:
        return len(self._pcm)

    @property
    def in_turn(self) -> bool:
        return self.speaking if self._rules else bool(self._pcm)

    def configure(self, format_: Format, rules: TurnDetection | None) -> None:
        if format_ != self._format:
            self.clear()
        if rules is None or format_ != self._format:
            self._activity, self.speaking = None, False
        self._format, self._rules = format_, rules

    def check_room(self, size: int) -> None:
        if not self._rules and self._ms + 1000 * size / self._format.bytes_a_second > MAX_TURN_MS:
            message = f"the buffer holds at most {MAX_TURN_MS // 1000} s; commit or clear it"
            raise invalid("audio", message, "input_audio_buffer_full")

    def append(self, data: bytes) -> Iterator[Change]:
        if self._format.rate:  # a client may cut its stream in the middle of a sample
            data = self._half_sample + data
            data, self._half_sample = data[: len(data) & ~1], data[len(data) & ~1 :]
        samples = self._format.decode(data)
        if self._rules and self._activity is None:
            self._activity = VoiceActivity(self._format.sample_rate)
            self._judged_ms = self._start_ms + self._ms
        self._pcm += samples.tobytes()
        if not self._rules or not self._activity:
            return
        for probability in self._activity.frames(samples):
            if change := self._judge(probability, self._rules):
                yield change
        if not self.speaking:
            self._cut(self._judged_ms - _KEPT_SILENCE_MS)

    def commit(self) -> Audio:
        if self._ms < _MIN_TURN_MS:
            message = f"the buffer holds {self._ms} ms of audio, and a turn needs at least {_MIN_TURN_MS} ms"
            raise invalid(None, message, "input_audio_buffer_commit_empty")
        audio = self._audio(self._pcm)
        self.clear()
        return audio

    def since(self, samples: int) -> Audio | None:
        """Of the open turn, if there is a frame of it. What has not been judged yet may be past its end."""
        end = ((self._judged_ms - self._start_ms) if self._rules else self._ms) * self._bytes_a_ms
        return (
            self._audio(self._pcm[2 * samples : end])
            if end - 2 * samples >= FRAME_MS * self._bytes_a_ms
            else None
        )

    def clear(self) -> None:
        self._start_ms += self._ms
        self._pcm, self._half_sample = bytearray(), b""
        self._activity, self.speaking, self._speech_frames = None, False, 0

    @property
    def _bytes_a_ms(self) -> int:
        return 2 * self._format.sample_rate // 1000

    @property
    def _ms(self) -> int:
        return len(self._pcm) // self._bytes_a_ms

    def _judge(self, probability: float, rules: TurnDetection) -> Change | None:
        self._judged_ms = now = self._judged_ms + FRAME_MS
        if not self.speaking:
            self._speech_frames = self._speech_frames + 1 if probability > rules.threshold else 0
            if self._speech_frames < _FRAMES_TO_START:
                return None
            self._cut(now - _FRAMES_TO_START * FRAME_MS - rules.prefix_padding_ms)
            if self._ended_ms is not None and now - self._ended_ms < _CUT_OFF_MS:
                self._pauses.append(now - self._speech_ms)
            self.speaking, self._speech_ms, self._speech_frames = True, now, 0
            self._is_paused = False
            return Started(self._start_ms)
        if probability > rules.threshold * _HYSTERESIS:
            if now - self._speech_ms > 2 * FRAME_MS:
                self._pauses.append(now - self._speech_ms)
            self._speech_ms = now
        silent = now - self._speech_ms >= max(self._silence_ms(rules), FRAME_MS)
        if silent or now - self._start_ms >= MAX_TURN_MS:
            self.speaking, self._ended_ms = False, now
            return Stopped(now, self._audio(self._cut(now)))
        if self._is_paused and now == self._speech_ms:
            self._is_paused = False
            return Resumed()
        if now - self._speech_ms == _PAUSE_MS and now - self._start_ms < _LONGEST_PAUSED_MS:
            self._is_paused = True
            return Paused(self._audio(self._pcm[: (now - self._start_ms) * self._bytes_a_ms]))
        return None

    def _silence_ms(self, rules: TurnDetection) -> int:
        if rules.type == "server_vad":
            return rules.silence_duration_ms
        least = _SILENCE_MS[rules.eagerness]
        return min(max(least, max(self._pauses, default=0) * 5 // 4), 2 * least)

    def _cut(self, until_ms: int) -> bytearray:
        ms = min(max(until_ms - self._start_ms, 0), self._ms)
        front = self._pcm[: ms * self._bytes_a_ms]
        del self._pcm[: len(front)]
        self._start_ms += ms
        return front

    def _audio(self, pcm: bytearray) -> Audio:
        return as_audio(np.frombuffer(pcm, np.int16), self._format.sample_rate)
