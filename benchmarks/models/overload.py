"""Listeners who hear a gap at twice the load: at a new replica, and at one that takes all who come."""

import asyncio
import json
import tempfile
from copy import deepcopy
from pathlib import Path
from time import monotonic
from typing import Any

import uvloop
import yaml

from benchmarks.chat_stream import new_session
from omnistage.playback import Playback
from tests.engines.vllm_omni import tiny
from tests.running import up

LISTENERS, SECONDS = 80, 12
_PCM_BYTES_A_SECOND = 48_000
_SPEAKER = f"""
import asyncio

import numpy as np

from omnistage import Audio, Engine


class Speaker(Engine):
    lock = asyncio.Lock()

    async def generate(self, request):
        for _ in range({SECONDS}):
            async with self.lock:
                await asyncio.sleep(0.1)
            yield Audio(np.zeros(24_000), 24_000)
"""


async def _listen(url: str, count: int, pause: float) -> tuple[int, float]:
    """How many heard a gap, and the time until all had their speech."""

    async def listen(after: float) -> bool:
        await asyncio.sleep(after)
        playback, body = Playback(), {"input": "Hello there.", "voice": "vivian", "response_format": "pcm"}
        async with session.post(f"{url}/v1/audio/speech", json=body) as reply:
            reply.raise_for_status()
            async for block in reply.content.iter_any():
                playback.add(len(block) / _PCM_BYTES_A_SECOND, monotonic())
        return bool(playback.underruns)

    async with new_session() as session:
        start = monotonic()
        return sum(await asyncio.gather(*(listen(n * pause) for n in range(count)))), monotonic() - start


def measure(name: str, stages: list[dict[str, Any]], folder: Path) -> None:
    head = {"apiVersion": "omnistage.io/v1alpha1", "kind": "OmniPipeline", "metadata": {"name": "tiny"}}
    pause = 0.0
    for fields, title in (({"maxConcurrency": 64}, "maxConcurrency: 64"), ({}, "unset")):
        spec = {
            "stages": [deepcopy(stage) | fields for stage in stages],
            "gateway": {"queueTimeoutSeconds": 280},
        }
        (file := folder / "pipeline.yaml").write_text(yaml.safe_dump(head | {"spec": spec}))
        with up(file, 900) as running:
            if not pause:
                uvloop.run(_listen(running.url, 2, 0))
                pause = uvloop.run(_listen(running.url, 64, 0))[1] / 64 / 2
            gaps, seconds = uvloop.run(_listen(running.url, LISTENERS, pause))
        print(f"| {name} | {title} | {gaps} of {LISTENERS} | {seconds:.0f} s |", flush=True)


def main(folder: Path) -> None:
    print("| Stage | Limit | Hear a gap | All are served in |\n|---|---|---|---|")
    (folder / "stages.py").write_text(_SPEAKER)
    measure("`python`", [{"name": "speak", "output": "audio", "python": {"class": "stages:Speaker"}}], folder)
    stages = tiny.initialised(tiny.checkpoint("qwen3-tts", folder / "tiny"))["spec"]["stages"]
    # Played at a third of its rate, since at its own a CPU barely keeps ahead of one listener.
    file = folder / "tiny/speech_tokenizer/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"output_sample_rate": 8000}))
    stages[0]["params"] = dict.fromkeys(("min_tokens", "max_tokens"), round(SECONDS * 12.5 / 3))
    # A first chunk of one frame is over before the second can come, whatever the load.
    even_chunks = {"initial_codec_chunk_frames": 8, "codec_chunk_frames": 8}
    for stage in stages:
        stage["vllmOmni"]["args"] |= {"max-num-seqs": 64, "connector-extra": even_chunks}
    measure("Qwen3-TTS", stages, folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
