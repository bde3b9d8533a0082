import json
import socket
import subprocess
import sys

import pytest
import yaml

from omnistage.bench.findings import advise
from tests.gateway.media.files import tone
from tests.running import up
from tests.simulation import pipeline_of

STAGES = """
import time
import numpy as np
from omnistage import Audio, Engine, Text

class Fast(Engine):
    async def generate(self, request):
        yield Text("a")

class Slow(Engine):
    def generate(self, request):
        for _ in range(2):
            yield Audio(np.zeros(24, "f4"), 24_000)
            time.sleep(0.2)
"""


def bench(*arguments):
    command = [sys.executable, "-m", "omnistage", "bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


@pytest.mark.slow
def test_it_finds_the_slow_stage_and_its_gaps(tmp_path):
    (tmp_path / "made.py").write_text(STAGES)
    pipeline = pipeline_of(
        {"name": "fast", "output": "text", "python": {"class": "made:Fast"}},
        {"name": "slow", "inputs": ["fast"], "output": "audio", "python": {"class": "made:Slow"}},
    )
    (tmp_path / "p.yaml").write_text(yaml.safe_dump(pipeline.manifest()))
    with up(tmp_path / "p.yaml") as running:
        result = bench(f"{running.url}/v1", "-c", "4,1", "-n", 2, "--json", "-", "--plot", tmp_path / "p.png")
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert [(level["concurrency"], level["requests"]) for level in found["levels"]] == [(1, 8), (4, 8)]
    assert all(level["underruns"] and level["firstAudioSeconds"] for level in found["levels"])
    assert found["advice"]["bottleneck"] == "slow"
    assert "stage 'slow'" in result.stderr
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_it_loads_the_speech_and_transcription_routes(tmp_path):
    (tmp_path / "made.py").write_text(STAGES)
    (recording := tmp_path / "tone.wav").write_bytes(tone())
    pipeline = pipeline_of(
        {"name": "fast", "output": "transcript", "accepts": ["audio"], "python": {"class": "made:Fast"}},
        {"name": "slow", "output": "audio", "accepts": ["text"], "python": {"class": "made:Slow"}},
    )
    (tmp_path / "p.yaml").write_text(yaml.safe_dump(pipeline.manifest()))
    with up(tmp_path / "p.yaml") as running:
        for options, stage, first in (
            (["--route", "speech"], "slow", "firstAudioSeconds"),
            (["--audio", recording], "fast", "firstTextSeconds"),
        ):
            result = bench(running.url, "-c", "4", "-n", 2, "--json", "-", *options)
            (level,) = json.loads(result.stdout)["levels"]
            assert (list(level["stages"]), level["requests"], bool(level[first])) == ([stage], 8, True)
        assert bench(running.url, "--route", "transcription").returncode == 2


def test_a_gateway_that_is_not_there_is_one_line():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        result = bench(f"127.0.0.1:{ours.getsockname()[1]}")
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)


def level(clients, rate, underruns=0):
    stages = {
        "a": {"waitingSeconds": 0, "computingSeconds": 0.1, "queueDepth": 1},
        "b": {"waitingSeconds": clients, "computingSeconds": 0.05, "queueDepth": clients},
    }
    return {
        "concurrency": clients,
        "requests": 9,
        "requestsPerSecond": rate,
        "underruns": underruns,
        "errors": {},
        "stages": stages,
    }


def test_the_target_is_a_share_of_the_depth_where_throughput_levels_off_or_speech_breaks_up():
    flat = advise([level(1, 1), level(10, 9.5), level(20, 10)])
    assert flat == {"bottleneck": "b", "kneeConcurrency": 10, "saturated": True, "targetQueueDepth": 7}
    assert advise([level(1, 1), level(10, 9), level(20, 18, underruns=3)])["targetQueueDepth"] == 7
    assert not advise([level(1, 1), level(10, 9)])["saturated"]
