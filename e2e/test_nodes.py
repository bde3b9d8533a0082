"""Real vLLM across pods, each with its own address and /dev/shm: `make test-nodes-cluster`."""

import pytest

from e2e.product import openai_client, wait_ready
from tests.models.nodes.pipelines import check_split, document, split

pytestmark = [pytest.mark.models, pytest.mark.long, pytest.mark.timeout(1800)]


def test_prefill_and_decode_of_two_pods_each_give_the_whole_models_answer(cluster, operator, namespace):
    cluster.apply(namespace, document(*split(nodes=2)))
    wait_ready(cluster, namespace, "chat", timeout=1200)
    followers = cluster.get(namespace, "pods", "-l", "omnistage.io/follower")["items"]
    assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in followers] == [0, 0]
    with openai_client(cluster, namespace, "chat") as client:
        check_split(client)
