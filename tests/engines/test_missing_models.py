import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from omnistage.engines.piper.descriptor import PiperSource
from omnistage.engines.piper.engine import PiperEngine
from omnistage.engines.piper.voices import VoiceError
from omnistage.engines.vllm.descriptor import VllmSource
from omnistage.engines.vllm.engine import VllmEngine
from omnistage.engines.vllm.faults import ModelError
from omnistage.engines.vllm.hub import find_model
from scripts import demo
from tests.running import up


class Hub(BaseHTTPRequestHandler):
    """Refuses every model, in the way that the model's name says: `401/GatedRepo`."""

    def do_HEAD(self):
        status, code = self.path.split("/")[1:3]
        self.send_response(int(status))
        self.send_header("X-Error-Code", code)
        self.end_headers()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(os, "environ", os.environ.copy())
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("401/GatedRepo", "it is gated"),
        ("401/RepoNotFound", "no such model"),
        ("404/RevisionNotFound", "no revision"),
        ("503/Down", "answered 503"),
        ("/no/such/folder", "neither a folder"),
    ],
)
async def test_a_model_that_cannot_be_had_fails_setup_in_one_line(hub, model, message):
    engine = VllmEngine(VllmSource(model=model))
    with pytest.raises(ModelError, match=message) as failed:
        await engine.setup()
    await engine.close()
    assert model in str(failed.value)
    assert "\n" not in str(failed.value)


def test_the_demo_says_in_one_line_which_model_is_missing_and_how_to_name_another(hub):
    os.environ["CHAT_MODEL"] = "404/RepoNotFound"
    with pytest.raises(SystemExit, match=r"\A.*'404/RepoNotFound'.*no such model.*CHAT_MODEL=.*\Z"):
        demo.main("Why?")


def test_a_folder_needs_no_hub_but_a_config(hub, tmp_path):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ModelError, match=r"holds no config\.json"):
        find_model(VllmSource(model=str(tmp_path)))
    (tmp_path / "config.json").write_text("{}")
    find_model(VllmSource(model=str(tmp_path)))


def test_with_no_hub_in_reach_the_cache_serves(hub, tmp_path):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ModelError, match="out of reach"):
        find_model(VllmSource(model="a/b"))
    for path, content in {"refs/main": "abc", "snapshots/abc/config.json": "{}"}.items():
        (tmp_path / "models--a--b" / path).parent.mkdir(parents=True)
        (tmp_path / "models--a--b" / path).write_text(content)
    find_model(VllmSource(model="a/b"))
    assert constants.HF_HUB_OFFLINE


@pytest.mark.parametrize(
    ("voice", "message"),
    [("ljspeech", "a name like"), ("/no/voice.onnx", "no file"), ("en_US-nobody-low", "not cached")],
)
async def test_a_voice_that_cannot_be_had_fails_setup(voice, message, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    engine = PiperEngine(PiperSource(voice=voice))
    with pytest.raises(VoiceError, match=message):
        await engine.setup()
    await engine.close()


@pytest.mark.long
@pytest.mark.parametrize(
    ("architecture", "kind"), [("MambaForCausalLM", "mamba"), ("Qwen3NextForCausalLM", "qwen3_next")]
)
def test_prefill_refuses_a_model_with_recurrent_layers_before_it_looks_for_weights(
    tmp_path, architecture, kind
):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture], "model_type": kind}))
    stages = [
        {"name": role, "vllm": {"model": str(tmp_path), "role": role, "args": {"max-model-len": 256}}}
        for role in ("prefill", "decode")
    ]
    stages[1] |= {"inputs": ["prefill"], "output": "text"}
    head = {"apiVersion": "omnistage.io/v1alpha1", "kind": "OmniPipeline", "metadata": {"name": "split"}}
    (file := tmp_path / "pipeline.yaml").write_text(json.dumps(head | {"spec": {"stages": stages}}))
    with (
        pytest.raises(AssertionError, match=f"{architecture} has Mamba or linear-attention layers"),
        up(file),
    ):
        pass
