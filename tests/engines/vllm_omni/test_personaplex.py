"""A tiny PersonaPlex, which answers each frame that it hears with one of its own."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from base64 import b64decode
from pathlib import Path

import httpx
import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from omnistage.client import Control
from tests.engines.vllm_omni import tiny
from tests.engines.vllm_omni.sessions import AUDIO, connected, opened
from tests.engines.vllm_omni.upstream_duplex import (
    FLOATS,
    FRAME,
    FRAMES,
    append,
    frames,
    said_by,
    said_in_lockstep,
)

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

CONTEXT = 160


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its voices are packed, as the real one's are."""
    folder = Path(tiny.checkpoint("personaplex", tmp_path_factory.mktemp("model") / "tiny"))
    Path(shutil.make_archive(folder / "voices", "gztar", folder, "voices")).rename(folder / "voices.tgz")
    shutil.rmtree(folder / "voices")
    return str(folder)


@pytest.fixture(scope="module")
def on_one_host(model, tmp_path_factory):
    """vLLM-Omni's own engines and connector, with our plugin."""
    return said_by(model, "personaplex", tmp_path_factory.mktemp("upstream"))


@pytest.fixture(scope="module")
def running(model, on_one_host, tmp_path_factory):
    document = tiny.initialised(model)
    for stage in document["spec"]["stages"]:
        stage["vllmOmni"]["args"] |= {"max-num-seqs": 2, "kv-cache-memory-bytes": 32 << 20}
    two_and_a_half = {"max-num-seqs": 8, "block-size": 32, "num-gpu-blocks-override": CONTEXT * 5 // 64}
    document["spec"]["stages"][0]["vllmOmni"]["args"] |= two_and_a_half | {"max-model-len": CONTEXT}
    with tiny.served(document, tmp_path_factory.mktemp("pipeline")) as running:
        yield running


async def hear(session, samples, size=FRAME):
    for start in range(0, len(samples), size):
        await session.socket.send(json.dumps(append(samples[start : start + size])))


def said(session):
    return said_in_lockstep(json.loads(event) async for event in session.socket)


async def answer(running, samples, size=FRAME, **settings):
    async with opened(running, **FLOATS | settings) as session:
        await hear(session, samples, size)
        return await said(session)


async def test_two_sessions_each_say_what_one_host_does_bit_for_bit(running, on_one_host):
    async with opened(running, **FLOATS) as first, opened(running, **FLOATS) as second:
        for frame in frames().reshape(-1, FRAME):
            await hear(first, frame)
            await hear(second, frame)
        assert [await said(first), await said(second)] == [on_one_host, on_one_host]
    text, sound = on_one_host[0], np.frombuffer(b64decode(on_one_host[1]), "<i2").reshape(-1, FRAME)
    assert text
    assert len({frame.tobytes() for frame in sound}) == FRAMES - 1


async def test_it_speaks_while_it_is_still_hearing(running, on_one_host):
    async with opened(running, **FLOATS) as session:
        sound = b""
        for piece in np.split(frames(), [2 * FRAME, 7 * FRAME]):
            await hear(session, piece)
            sound += b64decode((await session.until(AUDIO))["delta"])
    assert sound == b64decode(on_one_host[1])


@pytest.mark.parametrize("size", [480, 2400, FRAMES * FRAME])
async def test_the_size_of_an_append_changes_nothing(running, on_one_host, size):
    assert await answer(running, frames(), size) == on_one_host


async def test_whole_numbers_are_heard_like_floats(running, on_one_host):
    assert await answer(running, (frames() * 32768).astype("<i2"), input_audio_format="pcm16") == on_one_host


async def test_what_it_says_depends_on_what_it_hears_its_voice_and_its_persona(running, on_one_host):
    others = [
        await answer(running, frames()[::-1]),
        await answer(running, frames(), voice="NATM1"),
        await answer(running, frames(), instructions="It speaks noise."),
    ]
    assert len({sound for _, sound in [on_one_host, *others]}) == 4


async def test_a_cancel_starts_the_conversation_anew(running, on_one_host):
    async with opened(running, **FLOATS) as session:
        await hear(session, frames()[::-1])
        await said(session)
        await session.send("response.cancel")
        await session.until("response.done")
        await hear(session, frames())
        assert await said(session) == on_one_host


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"voice": "alloy"}, "there is no voice 'alloy.pt'"),
        ({"voice": "../voices/NATF2.pt"}, "there is no voice"),
        ({"voice": "x" * 5000}, "there is no voice"),
        ({"instructions": "Be brief. " * 100}, "no room to listen"),
        ({"extra_body": {"auto_response": False}}, "has no turns"),
        ({"extra_body": {"auto_response": 1}}, "has no turns"),
    ],
)
async def test_a_session_that_it_cannot_hold_is_refused_by_name(running, settings, words):
    async with connected(running) as session:
        await session.send("session.update", session=FLOATS | settings)
        assert words in (await session.until("error"))["error"]["message"]


async def test_commits_and_items_change_nothing(running, on_one_host):
    async with opened(running, **FLOATS) as session:
        await session.send("conversation.item.create", item={"type": "function_call", "call_id": "one"})
        assert (await session.until("error"))["error"]["code"] == "unsupported_event"
        for piece in np.split(frames(), [2400, 4800, 4 * FRAME]):
            await hear(session, piece)
            await session.send("input_audio_buffer.commit")
        assert await said(session) == on_one_host


async def test_the_loudest_floats_do_not_deafen_later_sessions(running, on_one_host):
    loud = np.sign(frames()) * np.finfo("<f4").max
    assert await answer(running, loud) == await answer(running, np.sign(loud))
    assert await answer(running, frames()) == on_one_host


async def test_new_weights_reach_the_parts_that_load_themselves(running, model, on_one_host, tmp_path):
    trained = shutil.copytree(model, tmp_path / "trained", ignore=shutil.ignore_patterns("voices.tgz"))
    weights = load_file(file := trained / "model.safetensors")
    save_file({name: each.roll(int(name.startswith("linears")), 0) for name, each in weights.items()}, file)
    control = Control(running.url)
    control.update_weights(str(trained))
    assert (await answer(running, frames()))[1] != on_one_host[1]
    control.sleep()
    control.update_weights(model)
    control.wake()
    assert await answer(running, frames()) == on_one_host


async def test_a_frame_that_repeats_the_last_is_spoken_too(running, model, tmp_path):
    silent = shutil.copytree(model, tmp_path / "silent")
    weights = load_file(file := silent / "model.safetensors")
    save_file({name: each * (not name.startswith("linears")) for name, each in weights.items()}, file)
    Control(running.url).update_weights(str(silent), stages=["personaplex"])
    try:
        async with asyncio.timeout(90):
            assert len(b64decode((await answer(running, frames()))[1])) == 2 * FRAME * (FRAMES - 1)
    finally:
        Control(running.url).update_weights(model, stages=["personaplex"])


async def test_its_voice_stays(running, on_one_host):
    async with opened(running, **FLOATS) as session:
        await session.send("session.update", session={"voice": "NATM1.pt"})
        assert "whole session" in (await session.until("error"))["error"]["message"]
        await hear(session, frames())
        assert await said(session) == on_one_host


async def test_a_full_context_ends_the_session_by_name_and_the_model_goes_on(running, on_one_host):
    async with opened(running, **FLOATS) as session:
        await hear(session, np.resize(frames(), CONTEXT * FRAME))
        assert (await session.until("error"))["error"]["code"] == "context_full"
        await session.socket.wait_closed()
    assert await answer(running, frames()) == on_one_host


def test_a_replica_takes_only_the_sessions_that_its_cache_can_hold_to_the_end(running):
    assert "stage 'personaplex' is ready for 2 requests" in running.log


def test_a_chat_is_told_where_to_go(running):
    reply = httpx.post(
        f"{running.url}/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}]}
    )
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "route_not_served")


DEPLOYED = """
import sys
from pathlib import Path

from omnistage.engines.vllm_omni.config.deploy import deploy
from omnistage.spec.stage import Stage

source = {"model": "example/personaplex", "stage": "personaplex", "args": {"session-mode": "duplex"}}
stage = Stage.model_validate({"name": "talk", "vllmOmni": source})
print(deploy(stage.source, [stage], {}, Path(sys.argv[1])).model)
"""


def test_a_name_on_the_hub_becomes_the_folder_in_which_it_looks_for_its_voices(model, tmp_path):
    (cached := tmp_path / "models--example--personaplex/refs").mkdir(parents=True)
    (cached / "main").write_text(commit := "0" * 40)
    snapshot = shutil.copytree(model, cached.parent / "snapshots" / commit, copy_function=os.symlink)
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", DEPLOYED, tmp_path], env=environment, text=True)
    assert printed.split()[-1] == str(snapshot)


ITS_OWN_CLIENT = """
import asyncio
import sys

from vllm_omni.clients.duplex import DuplexClient
from vllm_omni.clients.personaplex import create_duplex_session_config


async def main():
    async with DuplexClient(sys.argv[1], model="tiny", config=create_duplex_session_config()) as client:
        await client.stream_pcm(sys.stdin.buffer.read(), realtime=False)
        async for response in client.responses():
            async for piece in response.audio():
                return print(piece.hex())


asyncio.run(main())
"""


def test_vllm_omnis_own_client_hears_it(running, on_one_host):
    command = [sys.executable, "-c", ITS_OWN_CLIENT, f"ws{running.url[4:]}"]
    heard = subprocess.run(command, input=frames().tobytes(), stdout=subprocess.PIPE, check=True, timeout=300)
    assert bytes.fromhex(heard.stdout.split()[-1].decode()) == b64decode(on_one_host[1])[: 2 * FRAME]
