"""A tiny MiniCPM-o 4.5, whose stages keep one request for a whole session, against vLLM-Omni's own run."""

import json

import pytest

from tests.engines.vllm_omni import tiny, upstream_duplex
from tests.engines.vllm_omni.sessions import AUDIO, TEXT, opened

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        yield tiny.checkpoint("minicpm-o", tmp_path_factory.mktemp("model") / "tiny")


@pytest.fixture(scope="module")
def upstreams(model, tmp_path_factory):
    return upstream_duplex.said_by(model, "minicpmo_4_5", tmp_path_factory.mktemp("upstream"))


@pytest.fixture(scope="module")
def running(model, upstreams, tmp_path_factory):
    document = tiny.initialised(model, "--trust-remote-code")
    for stage in document["spec"]["stages"]:
        limits = (tiny.LIMITS | upstream_duplex.NO_MEDIA).items()
        stage["vllmOmni"]["args"] |= {name.replace("_", "-"): value for name, value in limits}
    document["spec"]["stages"][0]["replicas"] = 2
    with tiny.served(document, tmp_path_factory.mktemp("pipeline")) as running:
        yield running


async def said_in(*sessions):
    """Each second goes in while the answer is under way."""
    said = [[] for _ in sessions]
    for append in upstream_duplex.seconds():
        for session, own in zip(sessions, said, strict=True):
            await session.socket.send(json.dumps(append))
            own += [(await session.until(type_))["delta"] for type_ in (AUDIO, TEXT)]
    return said


async def test_two_sessions_each_say_what_upstream_does_bit_for_bit(running, upstreams):
    settings = upstream_duplex.settings()
    async with opened(running, **settings) as first, opened(running, **settings) as second:
        assert await said_in(first, second) == [upstreams, upstreams]
        assert [event["type"] for event in first.events].count("response.created") == 1
    assert len(set(upstreams)) == len(upstreams)


async def test_a_session_goes_on_after_its_answer_is_cancelled(running, upstreams):
    async with opened(running, **upstream_duplex.settings()) as session:
        await said_in(session)
        await session.send("response.cancel")
        assert (await session.until("response.done"))["response"]["status"] == "cancelled"
        assert (await said_in(session))[0][1] == upstreams[1]


def test_it_chats_too(running):
    reply = running.client.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": "Hello"}],
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "pcm16"},
        extra_body={"max_tokens": 6, "stage_params": {"tts": {"max_tokens": 60}}},
    )
    assert len(reply.choices[0].message.audio.transcript.split()) == 6
    assert len(reply.choices[0].message.audio.data) > 2 * 24_000
