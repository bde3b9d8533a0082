"""Prompts, and how to get from a client every bit of the answer."""

import io
import wave
from base64 import b64decode, b64encode
from hashlib import sha256
from typing import NamedTuple

import av
import numpy as np
import PIL.Image

FINGERPRINT = '''
from hashlib import sha256

import numpy as np

from omnistage import Audio, Engine, RequestError, Text


class Guard(Engine):
    async def generate(self, request):
        async for chunk in request.input:
            if "forbidden" in chunk.text:
                raise RequestError("the guard says no")
            for character in chunk.text:
                yield Text(character)


class Fingerprint(Engine):
    """The API has 16 bits for a sample. So this appends a hash of all 32, a byte to a sample."""

    async def generate(self, request):
        digest = sha256()
        async for chunk in request.input:
            digest.update(chunk.samples.tobytes())
            yield chunk
        yield Audio(np.frombuffer(digest.digest(), np.uint8) / np.float32(256), 24_000)
'''


class Answer(NamedTuple):
    text: str
    """The tiny models' text spells out each token's id."""
    tokens: int
    samples: int
    digest: str


class Case(NamedTuple):
    text: str
    media: dict = {}  # noqa: RUF012
    voice: str | None = None


def picture(seed):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 96, 3), np.uint8))


def recording():
    samples = np.random.default_rng(0).integers(-9000, 9000, 16_000, np.int16)
    return samples.astype(np.float32) / 32768, 16_000


CASES = {
    "text": Case("Hello there"),
    "one letter more": Case("Hello theres"),
    "voice": Case("Hello there", voice="ethan"),
    "image": Case("What is this?", {"image": picture(1)}),
    "other image": Case("What is this?", {"image": picture(2)}),
    "audio": Case("What is this?", {"audio": recording()}),
}


def digest_of(samples):
    return sha256(np.asarray(samples, np.float32).tobytes()).hexdigest()


def messages_of(case):
    parts, file = [], io.BytesIO()
    if image := case.media.get("image"):
        image.save(file, "PNG")
        url = f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    if audio := case.media.get("audio"):
        with wave.open(file, "wb") as writer:
            writer.setparams((1, 2, audio[1], 0, "NONE", ""))
            writer.writeframes((audio[0] * 32768).astype("<i2").tobytes())
        data = b64encode(file.getvalue()).decode()
        parts.append({"type": "input_audio", "input_audio": {"data": data, "format": "wav"}})
    return [{"role": "user", "content": [*parts, {"type": "text", "text": case.text}]}]


def film(pitch, seed=0):
    """A message of two seconds of video. With a pitch of 0 it has no sound track."""
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        video = container.add_stream("mpeg4", rate=2, width=96, height=64)
        if pitch:
            track = container.add_stream("aac", rate=16_000, layout="mono")
            wave = np.sin(np.arange(32_000, dtype=np.float32) * pitch)[None] / 2
            (frame := av.AudioFrame.from_ndarray(wave, "fltp", "mono")).sample_rate = 16_000
            container.mux([*track.encode(frame), *track.encode()])
        for number in range(4):
            container.mux(
                video.encode(av.VideoFrame.from_ndarray(np.asarray(picture(seed + number)), "rgb24"))
            )
        container.mux(video.encode())
    url = f"data:video/mp4;base64,{b64encode(file.getvalue()).decode()}"
    return [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": url}}]}]


def open_stream(client, case, **extra):
    return client.chat.completions.create(
        model="tiny",
        messages=messages_of(case),
        modalities=["text", "audio"],
        audio={"format": "pcm16"} | ({"voice": case.voice} if case.voice else {}),
        stream=True,
        stream_options={"include_usage": True},
        extra_body=extra,
    )


def sound_in(event):
    audio = event.choices and event.choices[0].delta.model_dump().get("audio")
    return b64decode(audio.get("data") or "") if audio else b""


def read(stream):
    """The answer of a pipeline that ends in `Fingerprint`, and its samples."""
    text, sound, tokens = "", b"", 0
    for event in stream:
        tokens = event.usage.completion_tokens if event.usage else tokens
        sound += sound_in(event)
        for choice in event.choices:
            delta = choice.delta.model_dump()
            text += delta.get("content") or (delta.get("audio") or {}).get("transcript") or ""
    samples = np.frombuffer(sound, "<i2") / 32768
    digest = np.rint(samples[-32:] * 256).astype(np.uint8).tobytes().hex()
    return Answer(text, tokens, len(samples) - 32, digest), samples[:-32]


def ask(client, case, **extra):
    return read(open_stream(client, case, **extra))[0]
