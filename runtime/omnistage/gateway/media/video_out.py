"""A stage's frames and sound as an MP4 file."""

import io
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from omnistage.chunks import Audio, Chunk, Video

_BT601, _LIMITED_RANGE = 6, 1
"""What FFmpeg converts to. Unless the file says so, players take a large video for BT.709."""
_SOUND_RATE = 48_000


class VideoEncoder:
    """Its methods are for a thread. They raise ValueError for what cannot be one video."""

    def __init__(self) -> None:
        import av

        self.file = io.BytesIO()
        self.size, self.seconds = "", 0.0
        self._container = av.open(self.file, "w", format="mp4")
        self._pictures: Any = None
        self._sound: Any = None
        self._unsent: list[Audio] = []
        self._shape: tuple[int, int, float] | None = None

    def add(self, chunks: Sequence[Chunk]) -> None:
        import av

        for chunk in chunks:
            if isinstance(chunk, Audio):
                if self._pictures and not self._sound:
                    raise ValueError("a video's sound must begin before its first frame")
                self._unsent.append(chunk)
            elif isinstance(chunk, Video) and chunk.frames.size:
                self._check(chunk)
                for pixels in chunk.frames[..., :3]:
                    even = np.pad(pixels, [(0, side % 2) for side in pixels.shape[:2]] + [(0, 0)], "edge")
                    self._container.mux(self._pictures.encode(av.VideoFrame.from_ndarray(even, "rgb24")))
                self.seconds += len(chunk.frames) / chunk.fps
            while self._sound and self._unsent:
                audio = self._unsent.pop(0)
                frame = av.AudioFrame.from_ndarray(np.array(audio.samples)[None], "flt", "mono")
                frame.sample_rate = audio.sample_rate
                self._container.mux(self._sound.encode(frame))

    def finish(self) -> None:
        if not self._pictures:
            raise ValueError("it ended without a frame")
        for stream in filter(None, (self._pictures, self._sound)):
            self._container.mux(stream.encode(None))
        self._container.close()

    def _check(self, video: Video) -> None:
        _, height, width, _ = video.frames.shape
        if self._shape not in (None, (height, width, video.fps)) or not 0.01 <= video.fps <= 1000:
            raise ValueError("a video's chunks must all have one size and one rate, of up to 1000 a second")
        if self._shape:
            return
        self._shape, self.size = (height, width, video.fps), f"{width + width % 2}x{height + height % 2}"
        rate = Fraction(video.fps).limit_denominator(1001)
        self._pictures = self._container.add_stream("libx264", rate, {"crf": "18", "preset": "veryfast"})
        codec = self._pictures.codec_context
        codec.width, codec.height, codec.pix_fmt = width + width % 2, height + height % 2, "yuv420p"
        codec.colorspace, codec.color_range = _BT601, _LIMITED_RANGE
        if self._unsent:
            self._sound = self._container.add_stream("aac", _SOUND_RATE, layout="mono")
