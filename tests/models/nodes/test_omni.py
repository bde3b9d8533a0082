"""`make test-nodes-omni`."""

import pytest

from omnistage.client import Control
from tests.engines.vllm_omni import tiny
from tests.engines.vllm_omni.cases import CASES, ask
from tests.models.nodes.pipelines import written
from tests.running import up

pytestmark = [pytest.mark.models, pytest.mark.long, pytest.mark.timeout(2400)]


def test_a_thinker_on_two_nodes_feeds_its_talker(tmp_path):
    stages = tiny.stages(tiny.checkpoint("qwen3-omni", tmp_path / "model"), chunked=True)
    stages[0]["nodes"] = 2
    with up(written(tmp_path, *stages, name="tiny"), timeout=1800) as running:
        client = running.client.with_options(timeout=600)
        answer = ask(client, CASES["text"])
        assert (answer.tokens, answer.samples > 0) == (12, True)
        assert ask(client, CASES["text"]) == answer != ask(client, CASES["one letter more"])
        (replica,) = Control(running.url).collective_rpc("weights_checksum", stages="thinker")
        assert len({each["result"] for each in replica.result}) == 2
