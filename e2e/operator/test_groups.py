"""How replicas of several pods get their nodes, and live. `e2e/test_nodes.py` has real ranks."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import pytest

from e2e.product import ask, openai_client, pipeline, pods_of, wait_for_condition, wait_ready

pytestmark = [pytest.mark.usefixtures("operator"), pytest.mark.timeout(900)]

NO_MODEL = """
import asyncio

from omnistage import Engine, Text
from omnistage.spec.stage import ENGINES


class Slow(Engine):
    deterministic = True

    def __init__(self, model):
        self.model = model

    async def generate(self, request):
        await asyncio.sleep(0.5)
        yield Text(self.model)


ENGINES["vllm"].create = lambda source, stage, context: Slow(source.model)
"""


def grouped(name, model="m", gateways=1, **fields):
    stage = {"name": name, "output": "text", "nodes": 2, "vllm": {"model": model}, **fields}
    return pipeline(name, stage, gateway={"replicas": gateways, "queueTimeoutSeconds": 300})


def groups_of(cluster, namespace, stage):
    """The pods of each group that has been let in, by rank."""
    groups = {}
    for pod in cluster.get(namespace, "pods", "-l", "omnistage.io/group")["items"]:
        labels = pod["metadata"]["labels"]
        if "deletionTimestamp" not in pod["metadata"] and labels["omnistage.io/pipeline"] == stage:
            groups.setdefault(labels["omnistage.io/group"], {})[int(labels["omnistage.io/node-rank"])] = pod
    return list(groups.values())


def test_half_placed_groups_give_their_gpus_to_one_that_fits(cluster, namespace):
    # Each pod takes one of the two GPU nodes. With no such image it is placed and never runs.
    fields = {"gateways": 0, "gpu": {"count": 2}, "image": "omnistage/no-such-image:1"}

    def placed(stage):
        groups = groups_of(cluster, namespace, stage)
        return sorted(sum("nodeName" in pod["spec"] for pod in group.values()) for group in groups)

    cluster.apply(namespace, grouped("big", nodes=3, rollout={"waitSeconds": 600}, **fields))
    cluster.wait_for(lambda: placed("big") == [2])
    cluster.apply(namespace, grouped("small", replicas=3, **fields))
    cluster.wait_for(lambda: placed("small") == [0])
    cluster.apply(namespace, grouped("big", nodes=3, rollout={"waitSeconds": 0}, **fields))
    cluster.wait_for(lambda: placed("small") == [0, 2], 120)
    assert len(pods_of(cluster, namespace, "small")) == 3
    assert "GaveWay" in cluster.kubectl("get", "events", "-n", namespace).stdout
    cluster.kubectl("delete", "-n", namespace, "omnipipelines", "--all")
    cluster.wait_for(lambda: not cluster.get(namespace, "pods,networkpolicies")["items"], 120)


@contextmanager
def traffic(client):
    """Fails if any request does."""
    done, answers = Event(), []

    def keep_asking():
        while not done.is_set():
            answers.append(ask(client, "think", "?"))

    with ThreadPoolExecutor(3) as threads:
        askers = [threads.submit(keep_asking) for _ in range(3)]
        try:
            yield answers
        finally:
            done.set()
        for asker in askers:
            asker.result()


@pytest.mark.long
def test_a_group_scales_fails_drains_and_rolls_as_one(cluster, namespace):
    site = {"kind": "ConfigMap", "apiVersion": "v1", "metadata": {"name": "site"}}
    container = {"name": "worker", "volumeMounts": [{"name": "site", "mountPath": "/site"}]}
    volumes = [{"name": "site", "configMap": {"name": "site"}}]
    fields = {
        "env": [{"name": "PYTHONPATH", "value": "/site"}],
        "podTemplate": {"spec": {"containers": [container], "volumes": volumes}},
        "gpu": {"count": 1},
    }

    def change(model, replicas):
        rollout = {"waitSeconds": 5, "maxUnavailable": 1}
        cluster.apply(namespace, grouped("think", model, replicas=replicas, rollout=rollout, **fields))
        wait_ready(cluster, namespace, "think", 300)
        cluster.wait_for(lambda: list(map(len, groups_of(cluster, namespace, "think"))) == [2] * replicas)

    def restarts(leader):
        """Once both are ready again."""
        (group,) = (each for each in groups_of(cluster, namespace, "think") if name(each[0]) == leader)
        statuses = [
            group.get(rank, {}).get("status", {}).get("containerStatuses", [{}])[0] for rank in (0, 1)
        ]
        assert all(each.get("ready") for each in statuses)
        return [each["restartCount"] for each in statuses]

    def name(pod):
        return pod["metadata"]["name"]

    cluster.apply(namespace, site | {"data": {"sitecustomize.py": NO_MODEL}})
    change("old", 2)
    first, second = ([name(group[0]), name(group[1])] for group in groups_of(cluster, namespace, "think"))
    with openai_client(cluster, namespace, "think", timeout=300) as client, traffic(client) as answers:
        cluster.signal(namespace, first[1], signal.SIGKILL)
        cluster.wait_for(lambda: restarts(first[0]) == [1, 1], 120)

        cluster.kubectl("delete", "pod", "-n", namespace, second[1], "--wait=false")
        cluster.wait_for(lambda: restarts(second[0]) == [1, 0], 120)

        cluster.partition(namespace, first[1])
        wait_for_condition(cluster, namespace, "think", "Degraded", "Crashing", 120)
        cluster.heal(namespace, first[1])
        cluster.wait_for(lambda: restarts(first[0]) == [2, 2], 120)

        change("new", 2)  # the old groups hold all four GPUs
        change("new", 1)
        cluster.wait_for(lambda: answers[-1] == "new")
    assert set(answers) == {"old", "new"}
    cluster.wait_for(
        lambda: len(cluster.get(namespace, "networkpolicies", "-l", "omnistage.io/group")["items"]) == 1
    )
