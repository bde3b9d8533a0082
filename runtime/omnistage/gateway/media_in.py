"""Recordings, pictures and films from clients, decoded within limits."""

import asyncio
import base64
import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from omnistage.chunks import Audio, Image, Video
from omnistage.gateway.errors import invalid

if TYPE_CHECKING:
    from av.container import InputContainer

MAX_SAMPLES = 64 << 20
"""For one recording: 69 minutes at 16 kHz, 23 at 48 kHz."""
MAX_PIXELS = 64 << 20
"""For one picture, or all the frames taken from one film."""
VIDEO_FPS = 2
PCM_RATE = 24_000

# Only formats that hold their own data: a playlist would make FFmpeg open files and URLs.
_AUDIO_FORMATS = "wav,w64,aiff,caf,mp3,flac,ogg,mov,matroska,aac,amr"
_IMAGE_FORMATS = "png_pipe,apng,jpeg_pipe,mjpeg,webp_pipe,gif,gif_pipe,bmp_pipe"
_VIDEO_FORMATS = "mov,matroska,avi,gif"

# Few threads, since each can hold a whole decoded file.
_threads = ThreadPoolExecutor(2, "decode")
Media = TypeVar("Media")


async def decoded(decode: Callable[[bytes], Media], content: bytes | str, param: str) -> Media:
    """A str is base64, bare or in a data: URL."""

    def work() -> Media:
        return decode(content if isinstance(content, bytes) else _from_base64(content))

    try:
        return await asyncio.get_running_loop().run_in_executor(_threads, work)
    except ValueError as error:
        raise invalid(param, str(error), "invalid_media") from None


def decode_pcm16(content: bytes) -> Audio:
    if not content or len(content) % 2:
        raise ValueError("pcm16 audio has two bytes for each sample, and at least one sample")
    return Audio(np.frombuffer(content, "<i2") / np.float32(32768), PCM_RATE)


def decode_audio(content: bytes) -> Audio:
    import av

    parts, count, rate = [], 0, 0
    with _opened(content, _AUDIO_FORMATS, "audio, such as WAV, MP3, FLAC, Ogg, M4A or WebM") as container:
        if not container.streams.audio:
            raise ValueError("the file has no sound track")
        shape, converter = None, av.AudioResampler()
        for frame in _frames(container, container.streams.audio[0]):
            rate = rate or frame.sample_rate
            if shape != (shape := (frame.format.name, frame.layout.name, frame.sample_rate)):
                converter = av.AudioResampler(format="flt", rate=rate)
            for packed in converter.resample(frame):
                if (count := count + packed.samples) > MAX_SAMPLES:
                    raise ValueError(
                        f"the audio is longer than {MAX_SAMPLES // rate // 60} minutes; split it"
                    )
                parts.append(packed.to_ndarray().reshape(packed.samples, -1).mean(axis=1, dtype=np.float32))
    if not count:
        raise ValueError("the audio has no samples")
    samples = np.nan_to_num(np.concatenate(parts), copy=False)
    return Audio(samples.clip(-1, 1, out=samples), rate)


def decode_image(content: bytes) -> Image:
    with _opened(content, _IMAGE_FORMATS, "a picture, such as PNG, JPEG, WebP or GIF") as container:
        for frame in _pictures(container):
            return Image(_upright(frame))
    raise ValueError(f"the picture is damaged, or has more than {MAX_PIXELS >> 20} megapixels")


def decode_video(content: bytes) -> Video:
    frames: list[Any] = []
    with _opened(content, _VIDEO_FORMATS, "a film, such as MP4 or WebM") as container:
        start = None
        for frame in _pictures(container):
            start = (frame.time or 0.0) if start is None else start
            if (frame.time or 0.0) - start >= len(frames) / VIDEO_FPS:
                if (len(frames) + 1) * frame.width * frame.height > MAX_PIXELS:
                    limit = f"{MAX_PIXELS >> 20} megapixels at {VIDEO_FPS} frames a second"
                    raise ValueError(f"the film is over the limit of {limit}; shorten or shrink it")
                frames.append(_upright(frame))
    if not frames:
        raise ValueError("the film has no frames")
    return Video(np.stack(frames), VIDEO_FPS)


def _from_base64(text: str) -> bytes:
    if text.startswith("data:"):
        text = text.partition(",")[2]
    try:
        return base64.b64decode("".join(text.split()) if "\n" in text else text, validate=True)
    except ValueError:
        raise ValueError("this is not valid base64") from None


@contextmanager
def _opened(content: bytes, formats: str, expected: str) -> Iterator["InputContainer"]:
    import av

    options = {"format_whitelist": formats, "protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
    try:
        with av.open(io.BytesIO(content), "r", options=options, metadata_errors="ignore") as container:
            yield container
    except (av.FFmpegError, EOFError, OSError):
        raise ValueError(f"the data is damaged, or is not {expected}") from None


def _frames(container: "InputContainer", stream: Any) -> Iterator[Any]:
    """A recording that was cut off may end in half a packet. Damage anywhere else is an error."""
    import av

    if stream.codec_context is None:
        raise ValueError("the file's codec is not supported")
    damage = None
    for packet in container.demux(stream):
        if damage and packet.size:
            raise damage
        try:
            yield from packet.decode()
        except av.InvalidDataError as error:
            damage = error


def _pictures(container: "InputContainer") -> Iterator[Any]:
    if not container.streams.video:
        raise ValueError("the file has no picture")
    stream = container.streams.video[0]
    if stream.codec_context is not None:
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
    return _frames(container, stream)


def _upright(frame: Any) -> Any:
    return np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))
