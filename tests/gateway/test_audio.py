import base64
import http.client
import json
import struct

import httpx
import numpy as np
import openai
import pytest

from omnistage import Audio
from omnistage.gateway import media_in
from omnistage.gateway.audio_out import AudioEncoder
from omnistage.gateway.bodies import MAX_BODY_BYTES
from tests.gateway.media import picture, tone
from tests.gateway.stages import SAMPLES_A_WORD


def hear(client, file, **options):
    return client.audio.transcriptions.create(model="toy", file=("any", file), **options)


def pitch(audio):
    return np.abs(np.fft.rfft(audio.samples)).argmax() / audio.seconds


@pytest.mark.parametrize(
    "options",
    [
        {"rate": 8000, "codec": "pcm_u8"},
        {"rate": 8000, "codec": "pcm_mulaw"},
        {"rate": 44_100, "codec": "pcm_s24le", "layout": "stereo"},
        {"rate": 96_000, "codec": "pcm_f32le", "layout": "7.1"},
        {"container": "mp3", "codec": "libmp3lame", "rate": 44_100},
        {"container": "flac", "codec": "flac"},
        {"container": "ogg", "codec": "libopus", "rate": 48_000},
        {"container": "ipod", "codec": "aac", "rate": 48_000},
        {"container": "webm", "codec": "libopus", "rate": 48_000, "layout": "stereo"},
    ],
    ids=str,
)
def test_ordinary_files_are_heard(client, options):
    assert hear(client, tone(**options)).text == "440 Hz for 1.0 s"


@pytest.mark.parametrize("size", [0, 0xFFFFFFFF])
def test_a_wav_with_a_streaming_header_is_heard(client, size):
    wav = bytearray(tone())
    for place in (4, wav.index(b"data") + 4):
        wav[place : place + 4] = struct.pack("<I", size)
    assert hear(client, bytes(wav)).text == "440 Hz for 1.0 s"


def test_a_transcript_comes_as_text_or_as_events(client):
    assert hear(client, tone(), response_format="text", temperature=0.2) == "440 Hz for 1.0 s\n"
    *deltas, done = hear(client, tone(), stream=True)
    assert "".join(event.delta for event in deltas) == done.text == "440 Hz for 1.0 s"


@pytest.mark.parametrize(
    "file", [b"", b"words", tone()[:78], picture(2, 2), b"ffconcat version 1.0\nfile a.wav\n"]
)
def test_what_is_no_audio_is_refused(client, file):
    with pytest.raises(openai.BadRequestError) as refused:
        hear(client, file)
    assert refused.value.param == "file"


def test_limits_hold_for_what_a_small_file_decodes_to(monkeypatch):
    monkeypatch.setattr(media_in, "MAX_SAMPLES", 8000)
    monkeypatch.setattr(media_in, "MAX_PIXELS", 8000)
    with pytest.raises(ValueError, match="longer than"):
        media_in.decode_audio(tone("flac", "flac"))
    with pytest.raises(ValueError, match="picture"):
        media_in.decode_image(picture(200, 200))
    assert media_in.decode_image(picture(20, 20)).pixels.shape == (20, 20, 3)


def test_a_body_over_the_limit_is_refused_before_it_is_sent(toy):
    connection = http.client.HTTPConnection(toy.url.removeprefix("http://"), timeout=10)
    connection.request("POST", "/v1/audio/transcriptions", headers={"Content-Length": MAX_BODY_BYTES + 1})
    assert connection.getresponse().status == 413
    connection.close()


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("format", ["wav", "pcm", "mp3", "flac", "opus", "aac"])
async def test_every_format_holds_the_sound_when_the_rate_changes_midway(format, streamed):
    encoder = AudioEncoder(format, streamed)
    parts = [
        await encoder.add([Audio(0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate), rate)])
        for rate in (22_050, 16_000)
    ]
    assert bool(parts[0]) == streamed
    file = b"".join([*parts, await encoder.finish()])
    audio = (media_in.decode_pcm16 if format == "pcm" else media_in.decode_audio)(file)
    assert (audio.seconds, pitch(audio)) == (pytest.approx(2, abs=0.1), pytest.approx(440, abs=2))


def test_speech_is_mp3_by_default_and_enters_at_the_speaker(client):
    speech = client.audio.speech.create(model="toy", voice="alloy", input="three words here")
    assert speech.response.headers["content-type"] == "audio/mpeg"
    assert pitch(media_in.decode_audio(speech.content)) == pytest.approx(440, abs=10)


def test_speech_comes_as_events(client):
    speech = client.audio.speech.create(
        model="toy", voice="a", input="x", response_format="pcm", stream_format="sse"
    )
    *deltas, done = (json.loads(line[6:]) for line in speech.text.splitlines() if line)
    assert sum(len(base64.b64decode(delta["audio"])) for delta in deltas) == 2 * SAMPLES_A_WORD
    assert done["type"] == "speech.audio.done"


def test_raw_speech_that_fails_midway_does_not_look_whole(toy):
    body = {"input": "x", "voice": "broken", "response_format": "pcm"}
    with pytest.raises(httpx.HTTPError):
        httpx.post(f"{toy.url}/v1/audio/speech", json=body).raise_for_status()
