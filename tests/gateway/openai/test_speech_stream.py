"""vLLM-Omni's routes for speech from streamed text, and for a batch of texts."""

import json

import pytest
from websockets.exceptions import ConnectionClosedOK, InvalidStatus
from websockets.sync.client import connect

from tests.gateway.conftest import KEY
from tests.gateway.openai.test_vllm_omni_clients import frames_in
from tests.gateway.stages import SAMPLES_A_WORD
from tests.running import wait_for

pytestmark = pytest.mark.slow


class Stream:
    def __init__(self, socket):
        self.socket = socket

    def send(self, type_, **fields):
        self.socket.send(json.dumps({"type": type_, **fields}))

    def until(self, type_):
        """The events up to it, with audio as its size."""
        events = []
        while not events or events[-1]["type"] != type_:
            message = self.socket.recv(30)
            events.append(json.loads(message) if isinstance(message, str) else {"type": len(message)})
        return events


def address(running, path="/v1/audio/speech/stream"):
    return f"ws{running.url[4:]}{path}"


@pytest.fixture
def stream(guarded):
    with connect(address(guarded), additional_headers={"Authorization": f"Bearer {KEY}"}) as socket:
        yield Stream(socket)


def test_an_utterance_is_one_file_and_the_connection_serves_the_next(stream):
    stream.send("session.config", model="toy", voice="ethan", speed=1.0)
    for number in range(2):
        stream.send("input.text", text="One. ")
        stream.send("input.text", text="Two.")
        stream.send("input.done")
        start, audio, done, end = stream.until("session.done")
        assert (start["sentence_text"], start["format"], start["utterance_index"]) == (
            "One. Two.",
            "wav",
            number,
        )
        assert (done["total_bytes"], done["error"], end["total_sentences"]) == (audio["type"], False, 1)
    stream.send("session.close")
    with pytest.raises(ConnectionClosedOK):
        stream.until("anything")


def test_a_sentence_is_spoken_before_the_text_ends(stream):
    stream.send("session.config", split_granularity="sentence", stream_audio=True, response_format="pcm")
    stream.send("input.text", text="Dr. Who came, and after a long while he went. And th")
    start, *audio, _ = stream.until("audio.done")
    assert start["sentence_text"] == "Dr. Who came, and after a long while he went."
    assert sum(part["type"] for part in audio) == 2 * SAMPLES_A_WORD
    stream.send("input.text", text="en?")
    stream.send("input.done")
    start, *_, end = stream.until("session.done")
    assert (start["sentence_text"], start["sentence_index"], end["total_sentences"]) == ("And then?", 1, 2)


def test_a_mistake_is_named_and_the_session_goes_on(stream):
    for type_, fields, words in [
        ("input.text", {"text": "Hi"}, "session.config first"),
        ("session.config", {"word_timestamps": True}, "no word times"),
        ("session.config", {"stream_audio": True}, "pcm"),
        ("session.config", {"model": "other"}, "does not exist"),
        ("session.config", {"voice": "broken"}, None),
        ("input.text", {"text": 7}, "must be a string"),
        ("input.text", {"text": "a" * 100_001}, "100,000"),
        ("input.text", {"text": "Hi"}, None),
        ("session.config", {}, "under way"),
        ("input.done", {}, "stage 'speak'"),
    ]:
        stream.send(type_, **fields)
        assert words is None or words in stream.until("error")[-1]["message"]
    assert stream.until("session.done")[0]["error"] is True


def test_it_needs_a_key_and_a_pipeline_in_turns_has_no_duplex_sessions(guarded, toy):
    for url, status in [
        (address(guarded), 401),
        (address(toy, "/v1/realtime?duplex=1"), 400),
        (address(toy, "/v1/duplex"), 400),
    ]:
        with pytest.raises(InvalidStatus, match=str(status)):
            connect(url)


def test_each_item_of_a_batch_has_its_own_result_and_the_batchs_defaults(guarded):
    items = [{"input": "One", "speaker": "ethan"}, {"input": "Two"}]
    reply = guarded.http.post("/v1/audio/speech/batch", json={"items": items, "voice": "broken"}).json()
    assert (reply["total"], reply["succeeded"], reply["failed"]) == (2, 1, 1)
    good, bad = reply["results"]
    assert (frames_in(good["audio_data"]), good["media_type"]) == (SAMPLES_A_WORD, "audio/wav")
    assert (bad["index"], bad["status"], "stage 'speak'" in bad["error"]) == (1, "error", True)
    assert guarded.http.post("/v1/audio/speech/batch", json={"items": items * 17}).status_code == 400


def test_its_speech_counts_for_its_key(guarded):
    (file := guarded.keys / "named").write_text('{"key": "sk-named", "name": "reader"}')
    headers = {"Authorization": "Bearer sk-named"}
    try:
        wait_for(lambda: guarded.http.get("/v1/models", headers=headers).is_success)
        with connect(address(guarded), additional_headers=headers) as socket:
            (stream := Stream(socket)).send("session.config")
            stream.send("input.text", text="Hi")
            stream.send("input.done")
            stream.until("session.done")
    finally:
        file.unlink()
    assert 'omnistage_key_tokens_total{key="reader"' in guarded.http.get("/metrics").text
