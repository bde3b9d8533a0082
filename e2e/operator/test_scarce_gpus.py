"""`gpuBudget` and `idleAction: sleep`, on the cluster's four pretend GPUs."""

from itertools import groupby

import pytest

from e2e.mixed_traffic import STAGES, clients_of, ready_replicas, within_budget
from e2e.product import (
    ask,
    code,
    deployment_history,
    openai_client,
    pipeline,
    pods_of,
    python_stage,
    restart_operator,
    row_of,
    wait_ready,
)

pytestmark = [pytest.mark.usefixtures("operator"), pytest.mark.timeout(900), pytest.mark.long]

SLEEPER = """
from omnistage import Engine, Text, rpc


class Sleeper(Engine):
    state = "fresh"

    async def generate(self, request):
        yield Text(self.state)

    @rpc
    def sleep(self):
        self.state = "asleep"

    @rpc
    def wake(self):
        self.state = "woken"
"""


def test_gpus_follow_the_mix_and_no_pod_waits_for_one_and_no_request_fails(cluster, namespace):
    def bottleneck():
        return cluster.get(namespace, "omnipipeline", "p")["status"].get("bottleneck")

    def limited_by(stage):
        return {"stage": stage, "message": "another replica needs 1 GPU, which no other stage can spare"}

    cluster.apply(namespace, code(STAGES), within_budget(4))
    wait_ready(cluster, namespace, "p", timeout=180)
    with clients_of(cluster, namespace, speak=False) as clients:
        cluster.wait_for(lambda: ready_replicas(cluster, namespace) == (3, 1), timeout=240)
        cluster.wait_for(lambda: bottleneck() == limited_by("think"), timeout=120)
        with deployment_history(cluster, namespace, "p-think") as states:
            clients.speak = True
            cluster.wait_for(lambda: ready_replicas(cluster, namespace) == (1, 3), timeout=240)
            restart_operator(cluster)
            cluster.wait_for(lambda: bottleneck() is None)
            cluster.wait_for(lambda: bottleneck() == limited_by("speak"), timeout=120)
    assert [count for count, _ in groupby(state["spec"]["replicas"] for state in states)] == [3, 2, 1]
    assert row_of(cluster, namespace, "p", "speak")["ceiling"] == 3
    assert not cluster.get(namespace, "events", "--field-selector=reason=FailedScheduling")["items"]


def test_an_idle_stage_keeps_its_pod_asleep_and_a_request_wakes_it(cluster, namespace):
    scaling = {"minReplicas": 0, "maxReplicas": 2, "idleSeconds": 2, "idleAction": "sleep"}
    stage = python_stage("a", "Sleeper", output="text", autoscaling=scaling)
    cluster.apply(namespace, code(SLEEPER), pipeline("p", stage))
    wait_ready(cluster, namespace, "p", timeout=180)
    pods = pods_of(cluster, namespace, "a").keys()
    with openai_client(cluster, namespace, "p") as client:
        for _ in range(2):
            cluster.wait_for(lambda: row_of(cluster, namespace, "p", "a").get("sleepingReplicas") == 1)
            assert ask(client, "p", "hi") == "woken"
    assert pods_of(cluster, namespace, "a").keys() == pods
