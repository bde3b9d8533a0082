"""LoRA adapters, whole and split, against transformers with the adapter merged in: `make test-adapters`."""

import json
import os

import httpx
import pytest
import torch
import yaml
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from omnistage.spec.configs import CONTROL_TOKEN_VARIABLE
from tests.models.engine.driving import FLAGS, prompt_of
from tests.models.examples import CHAT_MODEL
from tests.running import up
from tests.simulation import pipeline_of

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800), pytest.mark.filterwarnings("ignore:deprecated")]
PROMPT = prompt_of(300)
RANKS = {"formal": 8, "casual": 32}


def make_adapter(folder, rank):
    """Returns the model with it merged in."""
    model, tensors = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32), {}
    torch.manual_seed(rank)
    for name, layer in model.named_modules():
        if name.endswith("v_proj"):
            a, b = 0.05 * torch.randn(rank, layer.in_features), 0.05 * torch.randn(layer.out_features, rank)
            layer.weight.data += b @ a
            tensors |= {
                f"base_model.model.{name}.lora_{x}.weight": t for x, t in zip("AB", (a, b), strict=True)
            }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return model


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    models = {name: make_adapter(folder / name, rank) for name, rank in RANKS.items()}
    models["test"] = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    with torch.no_grad():
        expected = {
            name: model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1)
            for name, model in models.items()
        }
    engine = {
        "model": CHAT_MODEL,
        "args": FLAGS,
        "adapters": {name: str(folder / name) for name in RANKS},
    }
    pipeline = pipeline_of(
        {"name": "prefill", "vllm": engine | {"role": "prefill", "minPromptTokens": 0}},
        {"name": "decode", "inputs": ["prefill"], "output": "text", "vllm": engine | {"role": "decode"}},
    )
    (file := folder / "pipeline.yaml").write_text(yaml.safe_dump(pipeline.manifest()))
    with up(file, timeout=1200, env=os.environ | {CONTROL_TOKEN_VARIABLE: "token"}) as running:
        yield running, expected


def check(running, expected):
    for name in expected:
        reply = running.client.completions.create(
            model=name,
            prompt=PROMPT,
            max_tokens=1,
            logprobs=10,
            temperature=0,
        )
        ours = torch.tensor(sorted(reply.choices[0].logprobs.top_logprobs[0].values())[-3:])
        errors = {other: (ours - all_.sort().values[-3:]).abs().max() for other, all_ in expected.items()}
        assert min(errors, key=errors.get) == reply.model == name, errors
        assert errors[name] < 0.01, errors
        assert reply.usage.prompt_tokens_details.cached_tokens == len(PROMPT) - 1


def test_each_model_name_gets_its_own_weights_and_its_own_cache(served):
    running, expected = served
    listed = {model.id: getattr(model, "parent", None) for model in running.client.models.list()}
    assert listed == {"test": None, "casual": "test", "formal": "test"}
    check(running, expected)


@pytest.mark.parametrize(
    "calls", [[("update_weights", {"path": CHAT_MODEL})], [("sleep", {"level": 2}), ("wake", {})]]
)
def test_adapters_outlast_a_reload_of_the_weights(served, calls):
    running, expected = served
    for method, arguments in calls:
        body, headers = {"method": method, "arguments": arguments}, {"Authorization": "Bearer token"}
        reply = httpx.post(f"{running.url}/control/rpc", json=body, headers=headers, timeout=300)
        assert reply.status_code == 200, reply.text
    check(running, expected)
