"""`omnistage init`, the examples, and the table of pipelines. vLLM-Omni takes seconds to import."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from omnistage.spec.parse import parse_pipeline
from tests.engines.vllm_omni.tiny import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# One process for all of them, and not this one: see scripts/omni_site.py.
RUN_ALL = """
import json, sys
from click.testing import CliRunner
from omnistage.cli.init import init
results = [CliRunner().invoke(init, arguments) for arguments in json.loads(sys.argv[1])]
from scripts.omni_catalog import files
stale = [path.name for path, text in files().items() if path.read_text() != text]
with open(sys.argv[2], "w") as out:
    json.dump([stale, [[each.exit_code, each.stdout, each.stderr] for each in results]], out)
"""
DEPLOY = """
async_chunk: false
connectors:
  far: {name: MooncakeTransferEngineConnector, extra: {zmq_port: 50051, codec_chunk_frames: 10}}
stages:
  - {stage_id: 0, devices: "0,1", tensor_parallel_size: 2, env: {A: 1}}
  - {stage_id: 1, devices: "2,3", num_replicas: 2, default_sampling_params: {temperature: 0.5}}
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("init")
    for name, kind in (("omni", "qwen3_omni_moe"), ("plain", "gpt2")):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps({"model_type": kind}))
    (folder / "deploy.yaml").write_text(DEPLOY)
    (folder / "long.yaml").write_text("stages: [{stage_id: 7}]")
    omni = str(folder / "omni")
    runs = {
        "gpu": [omni],
        "cpu": [omni, "--cpu"],
        "deploy": [omni, f"--deploy={folder / 'deploy.yaml'}"],
        "has no pipeline for the model": [str(folder / "plain")],
        "HF_HUB_OFFLINE is set": ["nobody/nothing"],
        "qwen3_omni_moe": [omni, "--pipeline=qwen3_omni_mo"],
        "its output is action": [omni, "--pipeline=pi0"],
        "has a stage 7": [omni, f"--deploy={folder / 'long.yaml'}"],
        "is no vLLM-Omni deploy file": [omni, f"--deploy={folder / 'omni/config.json'}"],
    }
    command = [sys.executable, "-c", RUN_ALL, json.dumps(list(runs.values())), folder / "out.json"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)
    stale, results = json.loads((folder / "out.json").read_text())
    return stale, dict(zip(runs, results, strict=True))


def stages_of(ran, name):
    status, text, errors = ran[1][name]
    assert status == 0, errors
    return parse_pipeline(yaml.safe_load(text)).spec.stages


def test_the_examples_and_the_table_are_up_to_date(ran):
    assert ran[0] == [], "run `make omni-catalog`"


def test_stages_share_gpus_as_in_the_deploy_file_unless_it_is_for_the_cpu(ran):
    stages = stages_of(ran, "gpu")
    shape = [(stage.name, stage.output, stage.colocate_with or stage.gpu.count) for stage in stages]
    assert shape == [("thinker", "text", 1), ("talker", None, 1), ("code2wav", "audio", "talker")]
    assert [stage.vllm_omni.args["gpu-memory-utilization"] for stage in stages] == [0.9, 0.6, 0.1]
    assert [stage.gpu for stage in stages_of(ran, "cpu")] == [None] * 3


def test_a_deploy_file_is_converted(ran):
    thinker, talker, _ = stages_of(ran, "deploy")
    shared = {"async-chunk": False, "connector-extra": {"codec_chunk_frames": 10}}
    assert (thinker.gpu.count, thinker.env[0].value) == (2, "1")
    assert thinker.vllm_omni.args == shared | {"tensor-parallel-size": 2}
    assert (talker.replicas, talker.gpu.count) == (2, 1)
    assert talker.vllm_omni.args == shared | {"default-sampling-params": {"temperature": 0.5}}


def test_each_refusal_says_why(ran):
    for message, (status, text, errors) in list(ran[1].items())[3:]:
        assert (status, text) == (1, ""), message
        assert message in errors
