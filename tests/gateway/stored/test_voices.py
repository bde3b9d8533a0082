import io
import json
from base64 import b64decode, b64encode
from hashlib import sha256

import httpx
import numpy as np
import pytest
import soundfile

from tests.gateway.stored.conftest import serving

pytestmark = pytest.mark.slow


def recording(seconds):
    soundfile.write(
        file := io.BytesIO(), np.sin(np.arange(round(seconds * 16_000)) / 9) / 2, 16_000, format="FLAC"
    )
    return file.getvalue()


def upload(running, name, seconds=2, **fields):
    files = {"audio_sample": recording(seconds)} if seconds else {"unused": b""}
    return running.http.post("/v1/audio/voices", data={"name": name, "consent": "c1"} | fields, files=files)


def told(running, folder, voice, **extra):
    """The settings that the stage gets, with a recording as its length."""
    file = folder / "told"
    running.client.audio.speech.create(model="studio", input=str(file), voice=voice, extra_body=extra)
    params = json.loads(file.read_text())
    if url := params.get("ref_audio"):
        params["ref_audio"] = round(soundfile.info(io.BytesIO(b64decode(url.partition(",")[2]))).duration)
    return params


def uploaded(running):
    return [voice["name"] for voice in running.http.get("/v1/audio/voices").json()["uploaded_voices"]]


def test_a_voice_is_at_every_gateway_and_outlasts_them(tmp_path):
    with serving(tmp_path) as running:
        assert upload(running, "Zoë", ref_text="Hello.").json()["voice"]["name"] == "Zoë"
    with serving(tmp_path) as running:
        for name in ["Zoë", "ZOË", "zoe\N{COMBINING DIAERESIS}"] * 3:
            assert told(running, tmp_path, name) == {"voice": name, "ref_audio": 2, "ref_text": "Hello."}
        assert "Zoë" in running.http.get("/v1/audio/voices").json()["voices"]
        assert [running.http.delete("/v1/audio/voices/zoë").status_code for _ in range(2)] == [200, 404]
        assert told(running, tmp_path, "Zoë") == {"voice": "Zoë"}


@pytest.mark.parametrize("name", ["../../out", "a/b c%2F", ".", "x" * 256])
def test_a_name_is_only_text(studio, name):
    assert upload(studio, name).is_success
    assert name in uploaded(studio)
    assert {len(file.name) for file in studio.data.parent.rglob("*.jsonl")} == {70}
    assert {file.parent.name for file in studio.data.parent.parent.rglob("*.jsonl")} == {"voices"}


def test_a_recording_in_the_request_wins_and_a_new_upload_replaces_the_old(studio, tmp_path):
    upload(studio, "kim", ref_text="Old.")
    inline = f"data:audio/flac;base64,{b64encode(recording(5)).decode()}"
    assert told(studio, tmp_path, "kim", ref_audio=inline) == {"voice": "kim", "ref_audio": 5}
    upload(studio, "Kim", seconds=0, speaker_embedding="[0.5, 1]")
    assert told(studio, tmp_path, "kim") == {"voice": "kim", "speaker_embedding": [0.5, 1]}


@pytest.mark.parametrize(
    ("name", "fields", "param"),
    [
        ("Alloy", {}, "name"),
        ("own", {}, "name"),
        (" ", {}, "name"),
        ("bad", {"seconds": 0.5}, "audio_sample"),
        ("bad", {"seconds": 31}, "audio_sample"),
        ("bad", {"seconds": 0}, "audio_sample"),
        ("bad", {"speaker_embedding": "[1]"}, "audio_sample"),
    ],
)
def test_what_cannot_be_a_voice_is_refused(studio, name, fields, param):
    reply = upload(studio, name, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert name not in uploaded(studio)


def test_version_1_opens_and_a_later_one_is_named(studio, tmp_path):
    upload(studio, "any")
    file = studio.data / "voices" / f"{sha256(b'old').hexdigest()}.jsonl"
    stored = '{"version":1,"name":"Old","consent":"c","created_at":1,"embedding_source":"direct"}\n'
    file.write_text(stored + '{"speaker_embedding":[1.0]}\n')
    assert told(studio, tmp_path, "old") == {"voice": "old", "speaker_embedding": [1]}
    file.write_text(stored.replace('"version":1', '"version":2'))
    assert "a later release wrote it" in studio.http.get("/v1/audio/voices").text
    assert studio.http.delete("/v1/audio/voices/old").is_success


def test_without_storage_the_refusal_says_what_to_set(toy):
    reply = httpx.post(f"{toy.url}/v1/audio/voices", files={"audio_sample": recording(2)})
    assert (reply.status_code, "gateway.storage" in reply.text) == (404, True)
