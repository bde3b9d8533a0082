"""Data, stages with no answer, embeddings, and the routes that ask one model."""

from pathlib import Path

import httpx
import openai
import pytest

from tests.gateway.media.files import audio_part, image_part, picture, tone
from tests.gateway.realtime.talking import connected, silence, speech
from tests.running import up

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def centre():
    with up(Path(__file__).with_name("pipeline.yaml")) as running:
        yield running
    assert "failed in the gateway" not in running.log


def chat(centre, content="one two", **options):
    messages = [*options.pop("earlier", ()), {"role": "user", "content": content}]
    return centre.client.chat.completions.create(model="centre", messages=messages, **options)


def audited(file):
    return {"stage_params": {"audit": {"file": str(file)}}}


def test_data_comes_beside_the_answer_and_an_audit_shows_nothing(centre, tmp_path):
    whole = chat(centre, extra_body=audited(log := tmp_path / "log"))
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == ("You said one two", "stop")
    assert choice.message.data == [{"words": 2}, {"words": 4}]
    assert whole.usage.prompt_tokens == 22
    deltas = [event.choices[0].delta for event in chat(centre, stream=True, extra_body=audited(log))]
    assert sorted(value["words"] for delta in deltas for value in getattr(delta, "data", ())) == [2, 4]
    assert "secret" not in f"{whole}{deltas}"
    assert log.read_text() == "one two\n" * 2


def test_a_sink_runs_once_for_each_request_that_reaches_it(centre, tmp_path):
    fields = audited(log := tmp_path / "log")
    earlier = [{"role": "user", "content": [audio_part(tone())]}, {"role": "assistant", "content": "Ja."}]
    chat(centre, "next", earlier=earlier, extra_body=fields)
    centre.client.audio.speech.create(model="centre", input="unseen", voice="alloy", extra_body=fields)
    heard = centre.client.audio.transcriptions.create(model="centre", file=tone())
    assert (heard.text, heard.data) == ("auf Deutsch", [{"words": 2}])
    assert centre.client.responses.create(model="centre", input="last", extra_body=fields).output_text
    assert log.read_text() == "next\nlast\n"


def test_a_sink_s_failure_fails_the_request(centre):
    with pytest.raises(openai.BadRequestError, match="stage 'audit': this is not stored"):
        chat(centre, "forbidden")


def test_what_only_an_audit_would_see_is_refused(centre):
    with pytest.raises(openai.BadRequestError, match="takes image"):
        chat(centre, [{"type": "text", "text": "What is this?"}, image_part(picture(8, 8))])


def test_a_type_that_nobody_reads_is_logged_once(centre):
    chat(centre)
    chat(centre)
    lines = [line for line in centre.log.splitlines() if "nobody reads the `data`" in line]
    assert sum(line.startswith("think") for line in lines) == 1


async def test_a_realtime_session_gets_data_and_is_audited_once_a_turn(centre, tmp_path):
    async with connected(centre.async_client()) as talk:
        patient = {"input": {"turn_detection": {"silence_duration_ms": 2000}}}
        await talk.update(audio=patient, **audited(log := tmp_path / "log"))
        await talk.play(speech() + silence(0.5) + speech() + silence(2.5))
        assert sorted(value["words"] for value in (await talk.done())["data"]) == [2, 4]
    assert log.read_text() == "auf Deutsch\n"
    async with connected(centre.async_client(), extra_query={"intent": "transcription"}) as talk:
        await talk.play(speech() + silence(1))
        assert (await talk.until("conversation.item.input_audio_transcription.completed"))["data"] == [
            {"words": 2}
        ]


@pytest.mark.parametrize("format_", [openai.omit, "float"])
def test_embeddings_keep_the_order_of_their_inputs(centre, format_):
    texts = ["x" * length for length in range(1, 200)]
    reply = centre.client.embeddings.create(model="centre", input=texts, encoding_format=format_)
    assert [(each.index, each.embedding) for each in reply.data] == [(n, [n + 1, 0.5]) for n in range(199)]
    assert reply.usage.total_tokens >= sum(map(len, texts))
    assert centre.client.embeddings.create(model="centre", input="ab", dimensions=1).data[0].embedding == [2]


@pytest.mark.parametrize(
    ("given", "status"),
    [([], 400), ("", 400), (["a", 1], 400), (["a"] * 2049, 400), ([1], 400), ("wrong", 502)],
)
def test_what_cannot_be_embedded_is_an_error(centre, given, status):
    assert httpx.post(f"{centre.url}/v1/embeddings", json={"input": given}).status_code == status


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_translation_tells_the_stage_its_task(centre):
    reply = centre.client.audio.translations.create(
        model="centre", file=tone(), response_format="verbose_json"
    )
    assert (reply.text, reply.task) == ("in English", "translate")


def test_token_ids_come_whole_or_streamed(centre):
    asked = {"extra_body": {"return_token_ids": True}}
    whole = chat(centre, **asked)
    assert (whole.prompt_token_ids, whole.choices[0].token_ids) == ([7, 8], [1, 2])
    events = [event.model_dump() for event in chat(centre, stream=True, **asked)]
    assert [event["prompt_token_ids"] for event in events if "prompt_token_ids" in event] == [[7, 8]]
    assert [token for event in events for token in event["choices"][0].get("token_ids", ())] == [1, 2]
    assert "prompt_token_ids" not in chat(centre).model_dump()


def test_the_tokenizer_is_the_model_s_and_only_its_refusals_are_shown(centre):
    def post(path, **body):
        reply = httpx.post(f"{centre.url}/{path}", json=body)
        return reply.status_code, reply.json().get("tokens") or reply.json()["error"]["message"]

    assert post("tokenize", prompt="a bc") == (200, [10, 5])
    assert post("tokenize", prompt="refuse") == (400, "stage 'think': not that")
    assert post("tokenize", prompt=" ") == (502, "stage 'think': it failed to tokenize; the logs say why")
    assert post("tokenize", messages=[{"role": "user", "content": [image_part(picture(8, 8))]}])[0] == 400
    assert post("detokenize", tokens=[1])[0] == 404


@pytest.mark.parametrize("path", ["/tokenize", "/detokenize", "/v1/embeddings", "/v1/audio/translations"])
def test_each_needs_a_key(guarded, path):
    assert httpx.post(guarded.url + path, json={}).status_code == 401
