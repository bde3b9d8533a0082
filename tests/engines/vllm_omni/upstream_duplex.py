"""A MiniCPM-o session in vLLM-Omni by itself: what ours must equal.

python -m tests.engines.vllm_omni.upstream_duplex MODEL FOLDER
"""

import asyncio
import io
import json
import sys
from base64 import b64encode
from itertools import pairwise
from pathlib import Path

import soundfile
import yaml

from omnistage.engines.vllm_omni.life import prepare
from tests.engines.vllm_omni import tiny
from tests.engines.vllm_omni.cases import recording
from tests.engines.vllm_omni.sessions import AUDIO, TEXT
from tests.engines.vllm_omni.upstream import stay_on_this_machine
from tests.gateway.realtime.talking import speech

NO_MEDIA = {"limit_mm_per_prompt": dict.fromkeys(("image", "video", "audio"), 0)}
"""In chats, for which the tiny checkpoint has no processor."""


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


async def main(model, folder):
    prepare(model)
    from vllm_omni.config.stage_config import _DEPLOY_DIR
    from vllm_omni.entrypoints.duplex.realtime_input import RealtimeEnvelope
    from vllm_omni.entrypoints.duplex_omni import DuplexOmni

    stay_on_this_machine()
    for_cpu = tiny.LIMITS | NO_MEDIA | {"enforce_eager": True, "async_scheduling": False}
    stages = [for_cpu | {"stage_id": place, "gpu_memory_utilization": 0.05} for place in range(3)]
    content = {"base_config": str(_DEPLOY_DIR / "minicpmo_4_5.yaml"), "distributed_executor_backend": "uni"}
    (file := Path(folder, "deploy.yaml")).write_text(yaml.safe_dump(content | {"stages": stages}))
    patience = {"stage_init_timeout": 1200, "init_timeout": 1200}
    omni, said = DuplexOmni(model=model, deploy_config=str(file), trust_remote_code=True, **patience), []
    try:
        session = await omni.open_session(settings(), timeout=120)
        events = (event.to_realtime() async for event in session.events())
        for append in seconds():
            await session.submit(RealtimeEnvelope().translate(append))
            for type_ in (AUDIO, TEXT):
                said.append(await anext(event["delta"] async for event in events if event["type"] == type_))
    finally:
        omni.shutdown()
    Path(folder, "said.json").write_text(json.dumps(said))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
