"""Recordings and videos as parts of a message to vLLM, which takes them only as files."""

import io
from base64 import b64encode
from collections.abc import Sequence
from typing import Any

import PIL.Image

from omnistage.chunks import Audio, Chunk, Video


def media_part(chunk: Audio | Video) -> dict[str, Any]:
    """These formats lose nothing."""
    if isinstance(chunk, Video):  # vLLM's name for a list of frames, whatever their format
        return url_part("video", f"data:video/jpeg;base64,{','.join(map(png_in_base64, chunk.frames))}")
    import soundfile  # type: ignore[import-untyped]

    soundfile.write(file := io.BytesIO(), chunk.samples, chunk.sample_rate, format="WAV", subtype="FLOAT")
    return url_part("audio", f"data:audio/wav;base64,{b64encode(file.getbuffer()).decode()}")


def media_io_kwargs(chunks: Sequence[Chunk]) -> dict[str, dict[str, Any]] | None:
    """A list of frames does not say its rate, and vLLM would keep only the first 32."""
    video = next((chunk for chunk in chunks if isinstance(chunk, Video)), None)
    return {"video": {"fps": video.fps, "num_frames": -1}} if video else None


def png_in_base64(pixels: Any) -> str:
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=0)
    return b64encode(file.getbuffer()).decode()


def url_part(kind: str, url: str) -> dict[str, Any]:
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}
