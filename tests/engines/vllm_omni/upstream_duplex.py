"""A session in vLLM-Omni by itself: what ours must equal.

python -m tests.engines.vllm_omni.upstream_duplex MODEL FOLDER PIPELINE
"""

import asyncio
import io
import json
import sys
from base64 import b64decode, b64encode
from itertools import pairwise
from pathlib import Path

import numpy as np
import soundfile
import yaml

from omnistage.engines.vllm_omni.life import prepare
from omnistage.engines.vllm_omni.plugins import make_personaplex_importable
from tests.engines.vllm_omni import tiny
from tests.engines.vllm_omni.cases import recording
from tests.engines.vllm_omni.sessions import AUDIO, TEXT
from tests.engines.vllm_omni.upstream import stay_on_this_machine
from tests.gateway.realtime.talking import speech

NO_MEDIA = {"limit_mm_per_prompt": dict.fromkeys(("image", "video", "audio"), 0)}
"""In chats, for which the tiny checkpoint has no processor."""
FRAME, FRAMES = 1920, 12
"""PersonaPlex's speech comes in one frame and then in fives, so these leave none over."""
FLOATS = {"input_audio_format": "pcm_f32le", "sample_rate_hz": 24_000, "output_audio_format": "pcm16"}


def settings():
    soundfile.write(voice := io.BytesIO(), *recording(), format="WAV")
    return {
        "ref_audio": f"data:audio/wav;base64,{b64encode(voice.getvalue()).decode()}",
        "overlap_policy": "listen_only",
        "extra_body": {"auto_response": True, "force_listen_count": 0},
    }


def seconds(count=4):
    """Events with a second of speech each, after each of which the tiny model says some more.

    A little is always left over, or vLLM-Omni would put in silence whenever the next is late.
    """
    pcm = speech(16_000) * count
    pieces = (pcm[start:end] for start, end in pairwise([0, *range(35_200, 35_200 * count, 32_000)]))
    return [{"type": "input_audio_buffer.append", "audio": b64encode(piece).decode()} for piece in pieces]


class Mended:
    """As a worker extension, it has each engine's process import this module."""

    if "vllm_omni.model_executor" in sys.modules:
        make_personaplex_importable()


def frames():
    """What PersonaPlex hears, as its own client sends it."""
    return np.frombuffer(speech(24_000), "<i2")[: FRAMES * FRAME].astype("<f4") / 32768


def append(samples):
    return {"type": "input_audio_buffer.append", "audio": b64encode(samples.tobytes()).decode()}


async def said_in_lockstep(events):
    """Its text, and its sound, which is one frame behind."""
    text, sound = "", b""
    async for event in events:
        assert event["type"] != "error", event
        text += event["delta"] if event["type"] == TEXT else ""
        sound += b64decode(event["delta"]) if event["type"] == AUDIO else b""
        if len(sound) >= 2 * FRAME * (FRAMES - 1):
            return [text, b64encode(sound).decode()]
    raise AssertionError("the session has ended")


async def minicpmo_4_5(omni, envelope):
    session, said = await omni.open_session(settings(), timeout=120), []
    events = (event.to_realtime() async for event in session.events())
    for second in seconds():
        await session.submit(envelope.translate(second))
        for type_ in (AUDIO, TEXT):
            said.append(await anext(event["delta"] async for event in events if event["type"] == type_))
    return said


async def personaplex(omni, envelope):
    session = await omni.open_session(FLOATS, timeout=120)
    envelope.note_session_payload(FLOATS)
    for frame in frames().reshape(-1, FRAME):
        await session.submit(envelope.translate(append(frame)))
    return await said_in_lockstep(event.to_realtime() async for event in session.events())


def said_by(model, pipeline, folder):
    with tiny.in_background(log := folder / "log", "-m", __name__, model, folder, pipeline) as process:
        process.wait(600)
    assert (folder / "said.json").exists(), log.read_text()[-6000:]
    return json.loads((folder / "said.json").read_text())


async def main(model, folder, pipeline):
    prepare(model)
    from omnistage.engines.vllm_omni.config.topology import topology_of
    from vllm_omni.config.stage_config import _DEPLOY_DIR
    from vllm_omni.entrypoints.duplex.realtime_input import RealtimeEnvelope
    from vllm_omni.entrypoints.duplex_omni import DuplexOmni

    stay_on_this_machine()
    for_cpu = tiny.LIMITS | NO_MEDIA | {"enforce_eager": True, "async_scheduling": False}
    for_cpu["worker_extension_cls"] = f"{__spec__.name}.Mended"
    places = range(len(topology_of(model, pipeline, True).parts))
    stages = [for_cpu | {"stage_id": place, "gpu_memory_utilization": 0.05} for place in places]
    content = {"base_config": str(_DEPLOY_DIR / f"{pipeline}.yaml"), "distributed_executor_backend": "uni"}
    (file := Path(folder, "deploy.yaml")).write_text(yaml.safe_dump(content | {"stages": stages}))
    patience = {"stage_init_timeout": 1200, "init_timeout": 1200}
    omni = DuplexOmni(model=model, deploy_config=str(file), trust_remote_code=True, **patience)
    try:
        said = await globals()[pipeline](omni, RealtimeEnvelope())
    finally:
        omni.shutdown()
    Path(folder, "said.json").write_text(json.dumps(said))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
