"""A plain `vllm` stage that hears and sees. Its model is the thinker of a tiny Qwen2.5-Omni."""

import os

import pytest
import yaml

from tests.engines.vllm_omni import tiny
from tests.engines.vllm_omni.cases import Case, film, messages_of, recording
from tests.running import up

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]


def test_recordings_and_videos_reach_the_model_in_every_turn(tmp_path):
    source = {"model": tiny.checkpoint("qwen2.5-omni", tmp_path / "tiny")}
    source["args"] = tiny.LIMITS | {"enforce_eager": True, "gpu_memory_utilization": 0.05}
    stage = {"name": "think", "accepts": ["text", "audio", "video"], "output": "text", "vllm": source}
    head = {"apiVersion": "omnistage.io/v1alpha1", "kind": "OmniPipeline", "metadata": {"name": "tiny"}}
    (file := tmp_path / "pipeline.yaml").write_text(yaml.safe_dump(head | {"spec": {"stages": [stage]}}))
    # Its processor needs torchvision, which lies with vLLM-Omni. That is not loaded.
    env = os.environ | {"OMNISTAGE_DEV_OMNI_VISIBLE": "1", "VLLM_PLUGINS": ""}
    with up(file, timeout=900, env=env) as running:

        def read(messages):
            asked = {"max_tokens": 4, "temperature": 0, "logprobs": True}
            reply = running.client.chat.completions.create(model="tiny", messages=messages, **asked)
            return reply.usage.prompt_tokens, [item.logprob for item in reply.choices[0].logprobs.content]

        samples, rate = recording()
        sound, other = (messages_of(Case("Hi", {"audio": (each, rate)})) for each in (samples, samples[::-1]))
        assert read(sound)[0] == read(messages_of(Case("Hi")))[0] + 25 + 2  # a second, between two marks
        later = [{"role": "assistant", "content": "I see."}, {"role": "user", "content": "And?"}]
        for first, second in [(sound, other), (film(0), film(0, seed=9)), (film(0.1), film(0.9))]:
            for rest in ([], later):
                one, two = read([*first, *rest]), read([*second, *rest])
                assert (one[0], one[1] != two[1]) == (two[0], True)
