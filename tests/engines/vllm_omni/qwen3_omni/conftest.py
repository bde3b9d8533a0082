"""One tiny Qwen3-Omni under `omnistage up`, with `Fingerprint` after it."""

import pytest

from tests.engines.vllm_omni import tiny
from tests.engines.vllm_omni.cases import FINGERPRINT


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return tiny.checkpoint("qwen3-omni", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="package")
def running(model, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("pipeline")).joinpath("stages.py").write_text(FINGERPRINT)
    *stages, last = tiny.stages(model, chunked=True)
    stages[1]["vllmOmni"]["args"]["default_sampling_params"] = {"seed": None}  # a run again would be another
    reader = {
        "name": "fingerprint",
        "inputs": ["code2wav"],
        "accepts": ["audio"],
        "output": last.pop("output"),
    }
    spec = {
        "stages": [*stages, last, reader | {"python": {"class": "stages:Fingerprint"}}],
        "gateway": {"queueTimeoutSeconds": 400},  # for a killed replica to start again
    }
    head = {"apiVersion": "omnistage.io/v1alpha1", "kind": "OmniPipeline", "metadata": {"name": "tiny"}}
    with tiny.served(head | {"spec": spec}, folder) as running:
        yield running


@pytest.fixture
def client(running):
    return running.client
