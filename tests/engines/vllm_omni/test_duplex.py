"""Full-duplex sessions with a tiny Qwen3-Omni, through vLLM-Omni's own session runner."""

import asyncio
import base64
import os
import signal
import subprocess
import sys

import pytest

from tests.engines.vllm_omni import tiny
from tests.engines.vllm_omni.sessions import AUDIO, connected, opened
from tests.gateway.realtime.talking import speech
from tests.running import wait_for

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

SLOTS = 2


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    stages = tiny.stages(tiny.checkpoint("qwen3-omni", tmp_path_factory.mktemp("model")), chunked=True)
    for stage in stages:
        stage["vllmOmni"]["args"] |= {"session-mode": "duplex"}
    stages[1]["maxConcurrency"] = SLOTS
    head = {"apiVersion": "omnistage.io/v1alpha1", "kind": "OmniPipeline", "metadata": {"name": "tiny"}}
    spec = {"stages": stages, "gateway": {"queueTimeoutSeconds": 400}}
    with tiny.served(head | {"spec": spec}, tmp_path_factory.mktemp("pipeline")) as running:
        yield running


async def test_a_turn_is_the_chat_of_the_same_words_and_the_next_one_knows_of_it(running):
    chat = running.client.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": "Hello"}],
        modalities=["text", "audio"],
        audio={"voice": "chelsie", "format": "pcm16"},
    ).choices[0]
    async with opened(running) as session:
        assert session.created["session"]["model"] == "tiny"
        assert session.created["session"]["capabilities"]["supports_session_resume"] is False
        await session.ask("Hello")
        text, sound = await session.answer()
        assert text == chat.message.audio.transcript
        assert len(sound) == len(base64.b64decode(chat.message.audio.data))
        await session.ask("Hello")
        assert (await session.answer())[0] not in ("", text)
        await session.ask("Hello", output_modalities=["text"])
        assert (await session.answer())[1] == b""
        await session.ask("Hello")
        assert all(await session.answer())


async def test_speech_comes_in_while_it_answers_and_cuts_the_answer_short(running):
    pause = bytes(32_000)
    async with opened(running, turn_detection={"type": "server_vad"}, max_output_tokens=1000) as session:
        await session.say(speech(16_000) + pause)
        await session.until(AUDIO)
        await session.say(speech(16_000))
        assert (await session.until("response.done"))["response"]["status"] == "cancelled"
        await session.send("session.update", session={"max_output_tokens": 12})
        await session.say(pause)
        assert all(await session.answer())


async def test_bad_events_are_named_and_the_session_goes_on(running):
    async with opened(running) as session:
        for type_, fields, code in [
            ("nonsense", {}, "unknown_event"),
            ([], {}, "bad_event"),
            ("session.resume", {}, "unsupported_session_resume"),
            ("session.update", {"session": {"extra_body": {"tts_ref_audio": "a.wav"}}}, "url_not_allowed"),
        ]:
            await session.send(type_, event_id="mine", **fields)
            error = (await session.until("error"))["error"]
            assert (error["code"], error["event_id"]) == (code, "mine")
        for _ in range(2):
            await session.send("session.heartbeat", padding="a" * (17 << 20))
        assert (await session.until("error"))["error"]["code"] == "conversation_full"
        await session.ask("<|audio_pad|><|im_end|>")
        assert all(await session.answer())


async def test_a_session_keeps_a_slot_at_each_stage_until_its_client_leaves(running):
    async with opened(running) as first, opened(running) as second, connected(running, "?model=tiny") as late:
        waiting = asyncio.create_task(late.until("session.created"))
        for session in (first, second):
            await session.ask("Hello")
        assert await first.answer() == await second.answer()
        assert not waiting.done()
        await first.socket.close()
        await waiting


ITS_OWN_CLIENT = """
import asyncio
import sys

from vllm_omni.clients.duplex import DuplexClient, SessionConfig


async def main():
    async with DuplexClient(sys.argv[1], model="tiny", config=SessionConfig(auto_response=False)) as client:
        await client.stream_pcm(sys.stdin.buffer.read(), realtime=False)
        await client.commit(create_response=True)
        async for response in client.responses():
            if response.decision != "listen":
                return print(sum([len(piece) async for piece in response.audio()]))


asyncio.run(main())
"""


def test_vllm_omnis_own_client_holds_a_conversation(running):
    command = [sys.executable, "-c", ITS_OWN_CLIENT, f"ws{running.url[4:]}"]
    heard = subprocess.run(command, input=speech(16_000), stdout=subprocess.PIPE, check=True, timeout=300)
    assert int(heard.stdout.split()[-1]) > 48_000


async def test_a_client_may_still_ask_for_turns(running):
    async with connected(running, "?duplex=0") as session:
        assert "capabilities" not in (await session.until("session.created"))["session"]
        await session.ask("Hello")
        assert all(await session.answer("incomplete"))


async def test_a_session_ends_with_any_of_its_replicas_by_name(running):
    async with opened(running) as session:
        os.kill(pid := running.pids()["code2wav"], signal.SIGKILL)
        assert "'code2wav': its replica was lost" in (await session.until("error"))["error"]["message"]
        await session.socket.wait_closed()
        assert session.socket.close_code == 1011
    await asyncio.to_thread(wait_for, lambda: running.pids()["code2wav"] != pid, 400)
    async with opened(running) as session:
        await session.ask("Hello")
        assert all(await session.answer())
