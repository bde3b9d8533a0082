"""`make test-nodes`."""

import os
import signal

import httpx
import pytest
from safetensors.torch import load_file, save_file

from omnistage.client import Control
from tests.models.examples import chat_model_folder
from tests.models.nodes.pipelines import ask, check_answer, stage, written
from tests.running import up, wait_for

pytestmark = [pytest.mark.models, pytest.mark.long, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    with up(written(tmp_path_factory.mktemp("group"), stage("think", nodes=2)), timeout=900) as running:
        yield running


def of_ranks(control, method):
    (replica,) = control.collective_rpc(method)
    assert [each["rank"] for each in replica.result] == [0, 1]
    return [each["result"] for each in replica.result]


def test_two_nodes_give_the_whole_models_answer(group):
    check_answer(group.client)


def test_sleep_and_new_weights_reach_the_ranks_of_both_nodes(group, tmp_path):
    control, pids = Control(group.url), group.pids()
    ranks = of_ranks(control, "describe_rank")
    assert [os.getpgid(each["pid"]) for each in ranks] == [pids["think"], pids["think/1"]]
    before = of_ranks(control, "weights_checksum")
    weights = load_file(chat_model_folder() / "model.safetensors")
    save_file({name: tensor * 2 for name, tensor in weights.items()}, tmp_path / "model.safetensors")
    control.sleep(level=2)
    control.update_weights(tmp_path)
    control.wake()
    assert not set(of_ranks(control, "weights_checksum")) & set(before)
    control.update_weights(chat_model_folder())
    assert of_ranks(control, "weights_checksum") == before


def test_an_answer_survives_the_loss_of_a_follower(group):
    whole, pids = ask(group.client, 150).choices[0].message.content, group.pids()
    pieces = []
    for chunk in ask(group.client, 150, stream=True):
        pieces += [choice.delta.content for choice in chunk.choices if choice.delta.content]
        if len(pieces) == 1 and group.pids() == pids:
            os.killpg(pids["think/1"], signal.SIGKILL)
    assert "".join(pieces) == whole
    wait_for(lambda: 'omnistage_failovers_total{stage="think"} 1' in httpx.get(f"{group.url}/metrics").text)
    wait_for(lambda: all(group.pids()[name] != pids[name] for name in ("think", "think/1")))


def test_data_parallel_engines_on_two_nodes_serve_as_one(tmp_path):
    with up(
        written(tmp_path, stage("think", nodes=2, flags={"data-parallel-size": 2})), timeout=900
    ) as running:
        check_answer(running.client)
        answers = [ask(running.client, 100, stream=True) for _ in range(4)]
        texts = {"".join(each.choices[0].delta.content or "" for each in answer) for answer in answers}
        assert len(texts) == 1
