"""A real embedding model against transformers, also through an `openai` stage: `make test-embeddings`."""

import httpx
import numpy as np
import openai
import pytest
import torch
import yaml
from transformers import AutoModel, AutoTokenizer

from tests.models.examples import EXAMPLES
from tests.running import up
from tests.simulation import pipeline_of

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]
FILE = EXAMPLES / "embeddings.yaml"
MODEL = yaml.safe_load(FILE.read_text())["spec"]["stages"][0]["vllm"]["model"]
TEXTS = ["The ferry left at six.", "Wo ist der Bahnhof?", "word " * 200]


@pytest.fixture(scope="module")
def served():
    with up(FILE, timeout=600) as running:
        yield running


def expected(texts):
    tokens = AutoTokenizer.from_pretrained(MODEL)(texts, padding=True, truncation=True, max_length=256)
    tokens = tokens.convert_to_tensors("pt")
    with torch.no_grad():
        states = AutoModel.from_pretrained(MODEL)(**tokens).last_hidden_state
    summed = (states * tokens["attention_mask"][..., None]).sum(1)
    return torch.nn.functional.normalize(summed).numpy(), int(tokens["attention_mask"].sum())


def embed(running, texts, **options):
    reply = running.client.embeddings.create(model="embeddings", input=texts, **options)
    return np.array([each.embedding for each in reply.data]), reply.usage.prompt_tokens


def test_the_vectors_are_the_model_s(served, tmp_path):
    vectors, tokens = expected(TEXTS)
    server = {"baseUrl": f"{served.url}/v1", "model": "embeddings", "task": "embedding"}
    stage = {"name": "embed", "output": "embedding", "openai": server}
    pipeline = pipeline_of(stage, servedModelNames=["embeddings"])
    (file := tmp_path / "front.yaml").write_text(yaml.safe_dump(pipeline.manifest()))
    ids = [httpx.post(f"{served.url}/tokenize", json={"prompt": text}).json()["tokens"] for text in TEXTS]
    with up(file) as front:
        for ours, counted in (embed(served, TEXTS), embed(served, ids), embed(front, TEXTS)):
            assert (np.abs(ours - vectors).max() < 1e-3, counted) == (True, tokens)


def test_a_long_input_is_refused_unless_it_may_be_cut(served):
    with pytest.raises(openai.BadRequestError, match="truncate_prompt_tokens"):
        embed(served, long := ["word " * 1000])
    ours, _ = embed(served, long, extra_body={"truncate_prompt_tokens": -1})
    assert np.abs(ours - expected(long)[0]).max() < 1e-3


@pytest.mark.parametrize(
    ("options", "param"), [({"dimensions": 8}, "dimensions"), ({"input": [99_999]}, "input")]
)
def test_what_the_model_cannot_do_is_refused_by_name(served, options, param):
    with pytest.raises(openai.BadRequestError) as refused:
        served.client.embeddings.create(**{"model": "embeddings", "input": "a"} | options)
    assert refused.value.param == param
