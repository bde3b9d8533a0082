"""Small pipelines of one chat model, and the answer that all of them must give."""

import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.models.engine.driving import FLAGS
from tests.models.examples import CHAT_MODEL

TOKENS = 24
NIXL = {"kv-transfer-config": {"kv_connector": "NixlConnector"}}
MESSAGES = [{"role": "user", "content": "Tell me a long story about a dog, in short sentences. " * 6}]
"""Several blocks long."""


def stage(name, role=None, nodes=1, flags=None, model=CHAT_MODEL, **fields):
    source = {"model": model, "args": FLAGS | (flags or {})} | ({"role": role} if role else {})
    source |= {"minPromptTokens": 0} if role == "prefill" else {}
    fields |= {} if role == "prefill" else {"output": "text"}
    fields |= {"inputs": ["prefill"]} if role == "decode" else {}
    return {"name": name, "nodes": nodes, "vllm": source, **fields}


def split(**fields):
    return [stage(role, role, **fields) for role in ("prefill", "decode")]


def document(*stages, name="chat"):
    gateway = {"replicas": 1, "queueTimeoutSeconds": 900, "requestTimeoutSeconds": 1200}
    return {
        "apiVersion": "omnistage.io/v1alpha1",
        "kind": "OmniPipeline",
        "metadata": {"name": name},
        "spec": {"stages": list(stages), "gateway": gateway},
    }


def written(folder, *stages, name="chat"):
    (file := folder / "pipeline.yaml").write_text(yaml.safe_dump(document(*stages, name=name)))
    return file


def ask(client, tokens=TOKENS, **options):
    return client.with_options(timeout=1200).chat.completions.create(
        model="chat",
        messages=MESSAGES,
        temperature=0,
        max_tokens=tokens,
        extra_body={"ignore_eos": True},
        **options,
    )


def check_answer(client):
    """Against the whole model in one process. The tiny model is sure of little, so logprobs say more."""
    answer = ask(client, logprobs=True)
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    model = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")[
        "input_ids"
    ]
    expected = []
    with torch.no_grad():
        for _ in range(TOKENS):
            best = model(ids).logits[0, -1].log_softmax(-1).max(-1)
            ids = torch.cat([ids, best.indices.view(1, 1)], dim=1)
            expected.append(best.values.item())
    (choice,) = answer.choices
    assert choice.message.content == tokenizer.decode(ids[0, -TOKENS:], skip_special_tokens=True)
    given = [each.logprob for each in choice.logprobs.content]
    torch.testing.assert_close(given, expected, atol=1e-3, rtol=0)
    return answer


def check_split(client):
    usage = check_answer(client).usage
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


def check_nixl(client, log):
    usage = check_answer(client).usage
    assert usage.prompt_tokens_details.cached_tokens >= usage.prompt_tokens - 1
    # A load that fails is computed again, and would give the same answer.
    assert "NIXL transfer failure" not in log()
    assert "KV load failure" not in log()
