"""Routed experts of a `vllm` and a `vllmOmni` stage, against those that transformers computes."""

import io
import subprocess
import sys
from base64 import b64decode

import numpy as np
import openai
import pytest

from tests.engines.vllm_omni import tiny

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

HEAD = {"apiVersion": "omnistage.io/v1alpha1", "kind": "OmniPipeline", "metadata": {"name": "tiny"}}
FLAGS = {"enable-return-routed-experts": True}
MESSAGES = [{"role": "user", "content": "Which experts will read this?"}]
THINKER_ALONE = """
import sys
from importlib.util import find_spec

find_spec("vllm_omni")
import transformers

whole = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(sys.argv[1]).thinker
shape = whole.config.text_config.to_dict() | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
del shape["model_type"]
model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**shape))
model.model.load_state_dict(whole.model.state_dict())
model.lm_head = whole.lm_head
model.to(whole.dtype).save_pretrained(sys.argv[2])
transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The omni model, and its thinker as a plain language model."""
    omni, plain = (
        tiny.checkpoint("qwen3-omni", tmp_path_factory.mktemp("omni")),
        tmp_path_factory.mktemp("moe"),
    )
    subprocess.run([sys.executable, "-c", THINKER_ALONE, omni, plain], check=True, timeout=600)
    return omni, str(plain)


@pytest.fixture(scope="module", params=["vllm", "vllmOmni"])
def client(request, models, tmp_path_factory):
    args = tiny.LIMITS | FLAGS | {"enforce_eager": True, "gpu_memory_utilization": 0.05}
    stages = [{"name": "think", "output": "text", "vllm": {"model": models[1], "args": args}}]
    if request.param == "vllmOmni":
        stages = tiny.stages(models[0], chunked=True)
        stages[0]["vllmOmni"]["args"] |= FLAGS
    with tiny.served(HEAD | {"spec": {"stages": stages}}, tmp_path_factory.mktemp("pipeline")) as running:
        yield running.client


def chat(client, **fields):
    asked = {"max_tokens": 20, "temperature": 0, "logprobs": True} | fields
    return client.chat.completions.create(model="tiny", messages=MESSAGES, extra_body=asked)


def experts_in(choice):
    return np.load(io.BytesIO(b64decode(choice.routed_experts)))


def test_they_are_those_of_each_token_that_the_model_has_read(client, models):
    import torch
    import transformers

    choice = chat(client).choices[0]
    words = transformers.AutoTokenizer.from_pretrained(models[1])
    ids = words.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    ids += [item.token_id for item in choice.logprobs.content[:-1]]
    model = transformers.AutoModelForCausalLM.from_pretrained(models[1], dtype=torch.float32)
    scores = torch.stack(model(torch.tensor([ids]), output_router_logits=True).router_logits, 1)
    expected, given = np.sort(scores.topk(2).indices.numpy()), np.sort(experts_in(choice))
    assert given.shape == expected.shape == (len(ids), 2, 2)
    assert (given == expected).all(-1).mean() > 0.9  # bfloat16 breaks a few ties otherwise


def test_a_request_skips_the_start_of_its_prompt_and_each_choice_has_its_own(client):
    whole = experts_in(chat(client).choices[0])
    for choice in chat(client, routed_experts_prompt_start=9, n=2).choices:
        assert experts_in(choice).shape == whole[9:].shape
        assert (experts_in(choice) == whole[9:]).mean() > 0.9


@pytest.mark.parametrize("client", ["vllmOmni"], indirect=True)
def test_they_come_with_speech_too(client):
    speech = {"modalities": ["text", "audio"], "audio": {"voice": "ethan", "format": "wav"}}
    reply = chat(client, **speech)
    assert len(experts_in(reply.choices[0])) == reply.usage.total_tokens - 1


def test_they_come_after_a_stop_string_too(client):
    choice = chat(client).choices[0]
    reply = chat(client, stop=choice.logprobs.content[5].token)
    assert reply.usage.completion_tokens < 20
    assert len(experts_in(reply.choices[0])) >= reply.usage.total_tokens - 1


@pytest.mark.parametrize("fields", [{"stream": True}, {"routed_experts_prompt_start": 2000}])
def test_what_cannot_be_had_is_refused_by_name(client, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, **({"routed_experts_prompt_start": 0} | fields))
    assert refusal.value.param == "routed_experts_prompt_start"
