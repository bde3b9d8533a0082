"""The 8B shape as one stage and as two, and how to tell whether their answers agree."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from statistics import mean

from benchmarks.direct import as_file, relay
from tests.gpu.machine import REHEARSAL
from tests.running import up

if REHEARSAL:
    FLAGS = {"dtype": "float32", "enforce-eager": True, "max-model-len": 2048, "max-num-seqs": 8}
    FLAGS |= {"kv-cache-memory-bytes": 1 << 30}
else:
    FLAGS = {"max-model-len": 32_768, "max-num-seqs": 256, "kv-cache-memory-bytes": 12 << 30}
FLAGS |= {"gpu-memory-utilization": 0.1}  # with the cache's size given, only a check at the start
START_SECONDS = 1800
MOST_DISAGREEMENT = 0.25


@contextmanager
def served(model, split, env=None, **flags):
    def stage(name, **source):
        return {"name": name, "gpu": {"count": 1}, "vllm": {"model": model, "args": FLAGS | flags, **source}}

    stages = [stage("think")]
    if split:
        stages = [
            stage("prefill", role="prefill", minPromptTokens=0),
            stage("decode", role="decode") | {"inputs": ["prefill"]},
        ]
    stages[-1]["output"] = "text"
    with as_file(relay(1) | {"spec": {"stages": stages}}) as file, up(file, START_SECONDS, env) as running:
        yield running


def prompt(length, seed):
    """All end alike, so only the KV cache tells two apart."""
    return [*random.Random(f"{length} {seed}").choices(range(1000, 100_000), k=length - 1), 999]


def first_token(running, ids):
    """The logprobs of the likeliest, and how many of the prompt's tokens the last stage was spared."""
    reply = running.client.completions.create(
        model="relay", prompt=ids, max_tokens=1, temperature=0, logprobs=20
    )
    cached = (reply.model_dump()["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
    return reply.choices[0].logprobs.top_logprobs[0], cached


def mixed_prompts():
    lengths = [17, 129, 300, 40] if REHEARSAL else [17, 129, 300, 1500, 3000, 8000] * 32
    return [prompt(length, seed) for seed, length in enumerate(lengths)]


def under_load(split, prompts):
    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(partial(first_token, split), prompts))
    computed = [len(ids) - cached for ids, (_, cached) in zip(prompts, answers, strict=True)]
    assert set(computed) == {1}, f"of each prompt, decode computed {computed} tokens"
    return [logprobs for logprobs, _ in answers]


def distance(expected, got):
    best = sorted(expected, key=expected.get)[-5:]
    return mean(abs(expected[token] - got.get(token, min(got.values()))) for token in best)


def disagreement(expected, got):
    """The worst distance between two answers to one prompt, and the mean one between two prompts' answers.

    In bfloat16 the first is never zero, since sums depend on the batch. A wrong cache makes both alike.
    """
    worst = max(distance(*pair) for pair in zip(expected, got, strict=True))
    return worst, mean(map(distance, expected, expected[1:]))
