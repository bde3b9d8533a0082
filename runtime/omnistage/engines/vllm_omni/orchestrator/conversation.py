"""The conversation as vLLM-Omni reads it: lists of parts, and media as data URLs."""

import io
from base64 import b64decode, b64encode
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import av
import numpy as np
import soundfile  # type: ignore[import-untyped]

from omnistage.chunks import Audio, Chunk, Image, Text, Video
from omnistage.engines.conversation import KEPT_FIELDS, Message, last_user_turn, sent_and_made
from omnistage.engines.vllm.chat.media import media_part, png_in_base64, url_part
from omnistage.spec.base import MEDIA_KINDS

Part = dict[str, Any]
_SILENT_RATE = 16_000


def build_turns(
    messages: Sequence[Message], chunks: Sequence[Chunk], in_step: bool = False
) -> list[dict[str, Any]]:
    """`in_step`: each video takes in the recording that follows it, as its sound track."""
    last = last_user_turn(messages)
    turns = [
        {name: turn[name] for name in KEPT_FIELDS if turn.get(name) is not None}
        | {"content": [] if place == last else _earlier(turn.get("content") or "", in_step)}
        for place, turn in enumerate(messages)
    ]
    if last < 0:
        turns.append({"role": "user"})
    typed = messages[last]["content"] if last >= 0 else ""
    kinds = ["text"] if isinstance(typed, str) else [MEDIA_KINDS.get(part["type"], "text") for part in typed]
    turns[last]["content"] = _parts(in_order(chunks, kinds), in_step)
    return turns


def in_order(chunks: Sequence[Chunk], kinds: Sequence[str] = ()) -> list[Chunk]:
    """What other stages made, each one's text last, stands at the first of `kinds` that did not come."""
    sent, _ = sent_and_made(chunks)
    _, made = sent_and_made(sorted(chunks, key=lambda chunk: isinstance(chunk, Text)))
    place = next((at for at, kind in enumerate(kinds[: len(sent)]) if sent[at].kind != kind), len(sent))
    return [*sent[:place], *made, *sent[place:]]


def _earlier(content: str | Sequence[Part], in_step: bool) -> str | list[Part]:
    """Only the data of a medium is passed on: vLLM gives other fields meanings that are not the client's."""
    if isinstance(content, str):
        return content
    parts: list[Any] = []
    for part in content:
        if (kind := MEDIA_KINDS.get(part["type"])) is None:
            parts.append({"type": "text", "text": part["text"]})
        elif part["type"] == "input_audio":
            parts.append(url_part(kind, f"data:audio/wav;base64,{part['input_audio']['data']}"))
        else:
            parts.append(url_part(kind, part[part["type"]]["url"]))
    if in_step and any(part["type"] == "video_url" for part in parts):
        return _parts([_decoded(part) for part in parts], in_step)
    return parts


def _decoded(part: Part) -> Part | Chunk:
    """The gateway has made these files, so they are sound."""
    if part["type"] not in ("audio_url", "video_url"):
        return part
    file = io.BytesIO(b64decode(part[part["type"]]["url"].partition(",")[2]))
    if part["type"] == "audio_url":
        return Audio(*soundfile.read(file, dtype="float32"))
    with av.open(file, "r") as container:
        frames: Any = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return Video(np.stack(frames), float(container.streams.video[0].average_rate or 1))


def _parts(items: Sequence[Part | Chunk], in_step: bool) -> list[Part]:
    parts = []
    for before, item, after in zip([None, *items], items, [*items[1:], None], strict=False):
        if in_step and isinstance(item, Video):
            parts.append(_with_sound(item, after if isinstance(after, Audio) else None))
        elif not (in_step and isinstance(item, Audio) and isinstance(before, Video)):
            parts.append(_part(item) if isinstance(item, Chunk) else item)
    return parts


def _with_sound(video: Video, sound: Audio | None) -> Part:
    """vLLM reads the sound from the video's own file, and fails where there is none."""
    sound = sound or Audio(np.zeros(round(_SILENT_RATE * len(video.frames) / video.fps)), _SILENT_RATE)
    with av.open(file := io.BytesIO(), "w", format="mov") as container:
        pictures: Any = container.add_stream(
            "png", rate=Fraction(video.fps), options={"compression_level": "0"}
        )
        (pictures.height, pictures.width), pictures.pix_fmt = video.frames.shape[1:3], "rgb24"
        track: Any = container.add_stream("pcm_f32le", rate=sound.sample_rate, layout="mono")
        samples = av.AudioFrame.from_ndarray(np.array(sound.samples)[None], format="flt", layout="mono")
        samples.sample_rate = sound.sample_rate
        for pixels in video.frames:
            container.mux(pictures.encode(av.VideoFrame.from_ndarray(pixels[..., :3], format="rgb24")))
        container.mux([*pictures.encode(None), *track.encode(samples), *track.encode(None)])
    return url_part("video", f"data:video/quicktime;base64,{b64encode(file.getbuffer()).decode()}")


def _part(chunk: Chunk) -> Part:
    if isinstance(chunk, Audio | Video):
        return media_part(chunk)
    if isinstance(chunk, Image):
        return url_part("image", f"data:image/png;base64,{png_in_base64(chunk.pixels)}")
    assert isinstance(chunk, Text)
    return {"type": "text", "text": chunk.text}
