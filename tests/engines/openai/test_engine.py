"""Against a second omnistage, and against a server of the test's own that misbehaves."""

import asyncio
import io
import json
import logging
import os
import wave
from contextlib import asynccontextmanager
from email.utils import formatdate
from pathlib import Path
from time import monotonic, time

import numpy as np
import openai
import pytest
import yaml
from aiohttp import web

from omnistage import Request, RequestError, StageError, Text
from omnistage.engines import create_engine
from omnistage.engines.context import EngineContext
from omnistage.engines.openai import server
from omnistage.local.layout import Layout
from omnistage.spec.configs import API_KEYS_VARIABLE
from omnistage.spec.faults import InvalidPipeline
from omnistage.spec.parse import parse_pipeline
from tests.gateway.media.files import audio_part, image_part, picture, tone
from tests.operator.clusters import find, rendered
from tests.running import up, wait_for

KEY = "sk-hunter2"


def document(url, *tasks, **fields):
    places = {
        "transcription": {"name": "listen", "output": "transcript"},
        "chat": {
            "name": "think",
            "output": "text",
            "inputs": ["listen" if "transcription" in tasks else "request"],
        },
        "speech": {"name": "speak", "output": "audio", "inputs": ["think" if "chat" in tasks else "request"]},
    }
    stages = [
        places[task] | {"openai": {"baseUrl": url, "model": "toy", "task": task}} | fields for task in tasks
    ]
    head = {
        "apiVersion": "omnistage.io/v1alpha1",
        "kind": "OmniPipeline",
        "metadata": {"name": "p", "namespace": "n", "uid": "u"},
    }
    return head | {"spec": {"stages": stages}}


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    folder = tmp_path_factory.mktemp("front")
    (folder / "keys").write_text(KEY)
    with up(
        Path(__file__).parents[2] / "gateway/pipeline.yaml",
        env=os.environ | {API_KEYS_VARIABLE: str(folder / "keys")},
    ) as back:
        env = [{"name": "OPENAI_API_KEY", "value": KEY}]
        pipeline = document(f"{back.url}/v1", "transcription", "chat", "speech", env=env)
        pipeline["spec"]["stages"][1]["params"] = {"metadata": None}
        (folder / "pipeline.yaml").write_text(yaml.safe_dump(pipeline))
        with up(folder / "pipeline.yaml") as running:
            yield running
        assert KEY not in running.log


def chat(front, content, metadata=None, **fields):
    own = {"stage_params": {"think": {"metadata": metadata}}}
    return front.client.chat.completions.create(
        model="p", messages=[{"role": "user", "content": content}], extra_body=own, **fields
    )


@pytest.mark.slow
def test_speech_goes_through_three_of_the_server_s_routes(front):
    reply = chat(
        front,
        [audio_part(tone())],
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "wav"},
        logprobs=True,
    )
    (choice,) = reply.choices
    assert choice.message.audio.transcript.startswith("440 Hz for ")
    assert (
        choice.finish_reason,
        reply.usage.prompt_tokens,
        reply.usage.prompt_tokens_details.cached_tokens,
    ) == ("length", 7, 2)
    assert choice.logprobs.content[0].logprob == -1.5

    with wave.open(
        io.BytesIO(
            front.client.audio.speech.create(
                model="p", voice="alloy", input="One. Two.", response_format="wav"
            ).content
        )
    ) as wav:
        samples = np.frombuffer(wav.readframes(-1), "<i2") / 32768
    sentence = 0.5 * np.sin(2 * np.pi * 440 * np.arange(2400) / 24_000)
    assert samples == pytest.approx(np.tile(sentence, 2), abs=1e-3)

    timed = front.client.audio.transcriptions.create(
        model="p", file=tone(seconds=2), response_format="verbose_json"
    )
    assert [(each.end, each.text.strip()) for each in timed.segments] == [(2, "440 Hz for 2.0 s")]


@pytest.mark.slow
def test_pictures_settings_tools_reasoning_and_raw_prompts_pass(front):
    shown = chat(
        front, [{"type": "text", "text": "x"}, image_part(picture(4, 2))], {"do": "show"}, max_tokens=5
    )
    seen = json.loads(shown.choices[0].message.content)
    assert (seen["input"], seen["params"]["max_tokens"]) == (["x", [2, 4, 3]], 5)

    (choice,) = chat(front, "x", {"do": "call"}).choices
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning, call.id, call.function.arguments) == ("hm", "call_1", '{"city":"Oslo"}')

    (choice,) = front.client.completions.create(model="p", prompt="a bb", logprobs=1).choices
    assert (choice.text, choice.logprobs.token_logprobs) == ("a bb ", [-0.5, -1])


@pytest.mark.slow
def test_a_refusal_is_the_client_s_and_a_hang_up_stops_the_server(front, tmp_path):
    with pytest.raises(openai.UnprocessableEntityError, match="not this one"):
        chat(front, "x", {"do": "refuse"})
    with chat(front, "x", {"do": "hang", "notes": str(tmp_path)}, stream=True) as stream:
        assert next(event for event in stream if event.choices[0].delta.content)
        assert not (tmp_path / "think stopped").exists()
    wait_for((tmp_path / "think stopped").exists)


def events(*deltas, end=True):
    choices = [{"delta": {"content": delta}} for delta in deltas] + [
        {"delta": {}, "finish_reason": "stop"}
    ] * end
    text = "".join(f": ping\r\ndata:{json.dumps({'choices': [choice]})}\r\n\r\n" for choice in choices)
    return web.Response(text=text, content_type="text/event-stream")


def refusal(status, **headers):
    return web.json_response({"error": {"message": f"no, {KEY}"}}, status=status, headers=headers)


@asynccontextmanager
async def asking(monkeypatch, *replies):
    async def reply(request):
        times.append(monotonic())
        return replies[len(times) - 1]

    async def ask(**params):
        async def given():
            yield Text("x")

        request = Request(id="r", input=given(), params=params, deadline=time() + 30)
        return [chunk.text async for chunk in engine.generate(request)]

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(server, "_BACK_OFF_SECONDS", 0)
    times, app = [], web.Application()
    app.router.add_post("/v1/chat/completions", reply)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    (stage,) = parse_pipeline(document("http://{}:{}/v1/".format(*runner.addresses[0]), "chat")).stages
    await (engine := create_engine(stage, EngineContext())).setup()
    try:
        yield ask, times
    finally:
        await asyncio.gather(engine.close(), runner.cleanup())


async def test_it_waits_as_long_as_it_is_told_and_tries_again(monkeypatch):
    past = formatdate(time() - 5, usegmt=True)
    busy = refusal(429, **{"Retry-After": "0.3"}), refusal(503, **{"Retry-After": past})
    async with asking(monkeypatch, *busy, events("a", "b" * 300_000)) as (ask, times):
        assert await ask() == ["a", "b" * 300_000]
    assert times[1] - times[0] >= 0.3


@pytest.mark.parametrize(
    ("replies", "error", "status", "words"),
    [
        (lambda: [refusal(429, **{"Retry-After": "31"})], RequestError, 429, "busy"),
        (lambda: [refusal(503) for _ in range(server.TRIES)], StageError, 503, "answered 503"),
        (lambda: [refusal(400)], RequestError, 400, "no, "),
        (lambda: [refusal(401)], StageError, 502, "refused the stage's API key"),
        (
            lambda: [refusal(307, Location="/v1/chat/completions")],
            StageError,
            502,
            "check the stage's `baseUrl`",
        ),
        (lambda: [web.Response(text="<html>")], StageError, 502, "other than a JSON object"),
        (lambda: [events("a", end=False)], StageError, 502, "broke off"),
    ],
)
async def test_each_fault_is_named_and_the_key_is_told_to_nobody(
    monkeypatch, caplog, replies, error, status, words
):
    caplog.set_level(logging.DEBUG)
    async with asking(monkeypatch, *(sent := replies())) as (ask, times):
        with pytest.raises(error, match=words) as raised:
            await ask()
    assert (raised.value.status, len(times)) == (status, len(sent))
    assert KEY not in str(raised.value) + caplog.text


@pytest.mark.parametrize("name", ["model", "messages", "n", "service_tier"])
async def test_a_client_cannot_set_what_the_pipeline_does_not_offer(monkeypatch, name):
    async with asking(monkeypatch) as (ask, _):
        with pytest.raises(RequestError, match="not a setting"):
            await ask(**{name: "x"})


@pytest.mark.parametrize("secret", [None, {"name": "llm"}])
def test_a_stage_gets_a_key_only_if_it_names_one(secret, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    pipeline = document("http://llm/v1", "chat")
    pipeline["spec"]["stages"][0]["openai"]["apiKeySecretRef"] = secret
    (worker, _), _ = Layout(tmp_path, tmp_path, 0).children_of(parse_pipeline(pipeline))
    assert worker.environment.get("OPENAI_API_KEY") == (secret and KEY)
    (container,) = find(rendered(pipeline), "Deployment", "think")["spec"]["template"]["spec"]["containers"]
    given = [
        each["valueFrom"]["secretKeyRef"] for each in container["env"] if each["name"] == "OPENAI_API_KEY"
    ]
    assert given == ([{"name": "llm", "key": "token"}] if secret else [])


def test_two_cannot_share_a_pod_and_an_address_holds_no_password():
    pipeline = document("http://llm/v1", "chat", "speech")
    pipeline["spec"]["stages"][1]["colocateWith"] = "think"
    with pytest.raises(InvalidPipeline, match="would share its API key"):
        parse_pipeline(pipeline)
    with pytest.raises(InvalidPipeline, match="baseUrl"):
        parse_pipeline(document("http://user:password@llm/v1", "chat"))
