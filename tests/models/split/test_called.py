"""examples/prefill-decode.yaml behind a stage that calls it."""

import os

import pytest
import yaml

from omnistage.client import Control
from tests.models.examples import EXAMPLES, example
from tests.running import up

pytestmark = [pytest.mark.models, pytest.mark.long, pytest.mark.timeout(1200)]

TOKEN = "the-control-token-of-this-test"
AGENT = """
from omnistage import Engine

class Agent(Engine):
    async def generate(self, request):
        async for chunk in request.call("decode", request.input, params={"temperature": 0, "max_tokens": 12}):
            yield chunk
"""


def test_prefill_reads_the_prompt_of_a_call_and_decode_answers_it(tmp_path_factory):
    file = example(
        "prefill-decode", tmp_path_factory, {"worker-extension-cls": "tests.models.engine.probe.Probe"}
    )
    stages = (pipeline := yaml.safe_load(file.read_text()))["spec"]["stages"]
    agent = {"name": "agent", "calls": ["decode"], "python": {"class": "agent:Agent"}}
    stages.append(agent | {"output": stages[-1].pop("output")})
    file.write_text(yaml.safe_dump(pipeline))
    file.with_name("agent.py").write_text(AGENT)
    path = os.pathsep.join(filter(None, [str(EXAMPLES.parent), os.environ.get("PYTHONPATH")]))
    with up(
        file, timeout=900, env=os.environ | {"OMNISTAGE_CONTROL_TOKEN": TOKEN, "PYTHONPATH": path}
    ) as running:

        def tokens_computed():
            results = Control(running.url, TOKEN).call("collective_rpc", {"method": "take_counts"})
            return {each.stage: each.result[0]["result"]["tokens"] for each in results}

        tokens_computed()
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = running.client.chat.completions.create(model="chat", messages=messages, timeout=300)
        assert "Paris" in reply.choices[0].message.content
        usage = reply.usage
        assert tokens_computed() == {"prefill": 0, "decode": usage.total_tokens - 1}, "a short prompt"
        messages = [{"role": "user", "content": "Tell me a story about a dog. " * 50}]
        usage = running.client.chat.completions.create(model="chat", messages=messages, timeout=300).usage
        assert tokens_computed() == {"prefill": usage.prompt_tokens, "decode": usage.completion_tokens}
