"""A replica of three nodes under `omnistage up`. Its engine needs no model, and so no ranks."""

import os
import signal
from pathlib import Path

import pytest
import yaml

from omnistage.local.gpus import share_gpus
from omnistage.spec.parse import parse_pipeline
from tests.operator.clusters import document
from tests.running import up, wait_for

SITE = """
from omnistage.spec.stage import ENGINES

ENGINES["python"].spans_nodes = True
"""
STAGES = """
import asyncio
import os
from pathlib import Path

from omnistage import Engine, Text


class Gated(Engine):
    deterministic = True

    async def generate(self, request):
        yield Text("first ")
        async for chunk in request.input:
            while not Path(chunk.text).exists():
                await asyncio.sleep(0.02)
        yield Text("last")

    async def check_health(self):
        if Path(__file__).with_name(str(os.getpid())).exists():
            raise RuntimeError("a rank has died")
"""
NAMES = ("think", "think/1", "think/2")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("nodes")


@pytest.fixture(scope="module")
def group(folder):
    (folder / "sitecustomize.py").write_text(SITE)
    (folder / "stages.py").write_text(STAGES)
    pipeline = document("think", nodes=3, python={"class": "stages:Gated"})
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(pipeline))
    with up(folder / "pipeline.yaml", env=os.environ | {"PYTHONPATH": str(folder)}) as running:
        yield running


def begin(group, gate: Path):
    stream = group.client.chat.completions.create(
        model="p", messages=[{"role": "user", "content": str(gate)}], stream=True
    )
    pieces = (text for chunk in stream for choice in chunk.choices if (text := choice.delta.content))
    assert next(pieces) == "first "
    return pieces


def wait_for_restart(group, before):
    wait_for(lambda: all(group.pids()[name] != before[name] for name in NAMES), 90, lambda: group.log)


@pytest.mark.slow
def test_a_follower_whose_rank_dies_restarts_all_and_the_request_moves(group, folder, tmp_path):
    pids, pieces = group.pids(), begin(group, tmp_path / "gate")
    (folder / str(pids["think/2"])).touch()
    wait_for_restart(group, pids)
    (tmp_path / "gate").touch()
    assert list(pieces) == ["last"]
    assert "think | GroupBroken: node 2 of this replica was lost" in group.log
    assert "think/2 | RuntimeError: a rank has died" in group.log


@pytest.mark.slow
def test_a_follower_that_is_told_to_stop_stays_until_its_leader_has_drained(group, tmp_path):
    pids, pieces = group.pids(), begin(group, tmp_path / "gate")
    os.kill(pids["think/1"], signal.SIGTERM)
    wait_for(lambda: all(f"{name}: draining (pid {pids[name]})" in group.log for name in NAMES))
    os.kill(pids["think"], signal.SIGTERM)  # as when both pods are deleted; it is no second signal
    (tmp_path / "gate").touch()
    assert list(pieces) == ["last"]
    assert group.pids() == pids
    wait_for_restart(group, pids)


def test_each_node_gets_gpus_of_its_own():
    pipeline = document("think", nodes=2, gpu={"count": 2}, vllm={"model": "m"})
    del pipeline["spec"]["stages"][0]["python"]
    stages = parse_pipeline(pipeline).stages
    assert share_gpus(stages, list("0123")) == ({("think", 0): list("0123")}, [])
    with pytest.raises(ValueError, match="needs 4 GPUs, and there are 3"):
        share_gpus(stages, list("012"))
