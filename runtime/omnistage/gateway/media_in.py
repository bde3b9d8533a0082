"""Recordings, pictures and films from clients, decoded within limits."""

import asyncio
import base64
import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from time import thread_time
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from omnistage.chunks import Audio, Image, Video
from omnistage.gateway.budget import Claim
from omnistage.gateway.errors import invalid

if TYPE_CHECKING:
    from av.container import InputContainer

MAX_AUDIO_SECONDS = 65 * 60
MAX_SAMPLES = 64 << 20
"""A recording with more, which is 23 minutes at 48 kHz, is brought down to `SPEECH_RATE`."""
SPEECH_RATE = 16_000
MAX_PIXELS = 64 << 20
"""For one picture, or all the frames taken from one film."""
FRAME_PIXELS = 1 << 20
"""A film's frames are shrunk to this."""
VIDEO_FPS = 2
DECODE_SECONDS = 60
"""Of processor time, for one file."""
PCM_RATE = 24_000

# Only formats that hold their own data: a playlist would make FFmpeg open files and URLs.
_AUDIO_FORMATS = "wav,w64,aiff,caf,mp3,flac,ogg,mov,matroska,aac,amr"
_IMAGE_FORMATS = "png_pipe,apng,jpeg_pipe,mjpeg,webp_pipe,gif,gif_pipe,bmp_pipe"
_VIDEO_FORMATS = "mov,matroska,avi,gif"

# Few threads, since each can hold a whole decoded file.
_threads = ThreadPoolExecutor(2, "decode")
Media = TypeVar("Media", bound=Audio | Image | Video)


async def decoded(
    decode: Callable[[bytes], Media], content: bytes | str, param: str, claim: Claim | None = None
) -> Media:
    """A str is base64, bare or in a data: URL."""

    def work() -> Media:
        return decode(content if isinstance(content, bytes) else _from_base64(content))

    try:
        media = await asyncio.get_running_loop().run_in_executor(_threads, work)
    except ValueError as error:
        raise invalid(param, str(error), "invalid_media") from None
    if claim:
        claim.take(size_of(media))
    return media


def size_of(media: Audio | Image | Video) -> int:
    if isinstance(media, Audio):
        return media.samples.nbytes
    return media.pixels.nbytes if isinstance(media, Image) else media.frames.nbytes


def decode_pcm16(content: bytes) -> Audio:
    if not content or len(content) % 2:
        raise ValueError("pcm16 audio has two bytes for each sample, and at least one sample")
    return Audio(np.frombuffer(content, "<i2") / np.float32(32768), PCM_RATE)


def decode_audio(content: bytes) -> Audio:
    if audio := _samples(content, None) or _samples(content, SPEECH_RATE):
        return audio
    raise _too_long()


def _samples(content: bytes, rate: int | None) -> Audio | None:
    """None if there are too many at this rate. Without one, the recording keeps its own."""
    import av

    parts, count = [], 0
    with _opened(content, _AUDIO_FORMATS, "audio, such as WAV, MP3, FLAC, Ogg, M4A or WebM") as container:
        if not container.streams.audio:
            raise ValueError("the file has no sound track")
        shape, converter = None, av.AudioResampler()
        for frame in _frames(container, container.streams.audio[0]):
            rate = rate or frame.sample_rate
            if not 1000 <= frame.sample_rate <= 768_000:
                raise ValueError(f"the sample rate is {frame.sample_rate} Hz, not from 1000 to 768000")
            if shape != (shape := (frame.format.name, frame.layout.name, frame.sample_rate)):
                converter = av.AudioResampler(format="flt", rate=rate)
            for packed in converter.resample(frame):
                count += packed.samples
                if count > MAX_AUDIO_SECONDS * rate:
                    raise _too_long()
                if count > MAX_SAMPLES:
                    return None
                parts.append(packed.to_ndarray().reshape(packed.samples, -1).mean(axis=1, dtype=np.float32))
    if not (count and rate):
        raise ValueError("the audio has no samples")
    samples = np.nan_to_num(np.concatenate(parts), copy=False)
    return Audio(samples.clip(-1, 1, out=samples), rate)


def _too_long() -> ValueError:
    return ValueError(f"the audio is longer than {MAX_AUDIO_SECONDS // 60} minutes; split it")


def decode_image(content: bytes, longest_side: int | None = None) -> Image:
    with _opened(content, _IMAGE_FORMATS, "a picture, such as PNG, JPEG, WebP or GIF") as container:
        for frame in _pictures(container):
            scale = longest_side / max(frame.width, frame.height) if longest_side else 1
            return Image(_upright(frame, _shrunk(frame, scale)))
    raise ValueError(f"the picture is damaged, or has more than {MAX_PIXELS >> 20} megapixels")


def decode_video(content: bytes) -> Video:
    """A long film gets fewer frames a second, so that all of it fits."""
    frames: list[Any] = []
    fps, start, size = float(VIDEO_FPS), 0.0, (0, 0)
    with _opened(content, _VIDEO_FORMATS, "a film, such as MP4 or WebM") as container:
        for frame in _pictures(container):
            if not frames:
                start = frame.time or 0.0
                size = _shrunk(frame, (FRAME_PIXELS / (frame.width * frame.height)) ** 0.5)
            if (frame.time or 0.0) - start >= len(frames) / fps:
                frames.append(_upright(frame, size))
                if len(frames) > max(2, MAX_PIXELS // max(size[0] * size[1], 1 << 16)):
                    frames, fps = frames[::2], fps / 2
    if not frames:
        raise ValueError("the film has no frames")
    return Video(np.stack(frames), fps)


def _from_base64(text: str) -> bytes:
    if text[:5].lower() == "data:":
        text = text.partition(",")[2]
    if "\n" in text:
        text = text.replace("\n", "").replace("\r", "")
    try:
        return base64.b64decode(
            text + "=" * (-len(text) % 4), b"-_" if "-" in text or "_" in text else None, True
        )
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
    damage, deadline = None, thread_time() + DECODE_SECONDS
    for packet in container.demux(stream):
        if thread_time() > deadline:
            raise ValueError(f"decoding the file takes more than {DECODE_SECONDS} s; shorten or shrink it")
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
        stream.codec_context.thread_count = 1  # on the thread whose time is counted
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
    return _frames(container, stream)


def _shrunk(frame: Any, scale: float) -> tuple[int, int]:
    return max(1, round(frame.width * min(scale, 1))), max(1, round(frame.height * min(scale, 1)))


def _upright(frame: Any, size: tuple[int, int]) -> Any:
    pixels = frame.to_ndarray(format="rgb24", width=size[0], height=size[1], interpolation="AREA")
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))
