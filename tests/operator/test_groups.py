"""What the operator makes for a replica of several pods, and for engines that dial each other."""

from copy import deepcopy
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from omnistage_operator.groups.group import groups_in
from omnistage_operator.groups.scheduling import admitted, must_give_way
from omnistage_operator.observed import Observed
from omnistage_operator.status.problems import pod_problem
from tests.operator.clusters import document, find, pod_of, rendered

NOW = datetime(2030, 1, 1, tzinfo=UTC)
NIXL = {"kv-transfer-config": {"kv_connector": "NixlConnector"}}


def split(args=None, policies=False, **fields):
    pipeline = document("prefill", "decode", spec={"networkPolicy": {"enabled": policies}})
    for stage in pipeline["spec"]["stages"]:
        del stage["python"]
        stage |= {"vllm": {"model": "m", "role": stage["name"], "args": args or {}}, "nodes": 2} | fields
    return pipeline


def cluster(objects, leaders=1, stages=("prefill", "decode")):
    """With leaders that a ReplicaSet has just made."""
    owners, pods = [], []
    for stage in stages:
        template = find(objects, "Deployment", stage)["spec"]["template"]
        owners.append({"metadata": {"uid": stage}, "spec": {"template": template}})
        for number in range(leaders):
            pods.append(pod := deepcopy(template))
            pod["metadata"] |= {
                "name": f"{stage}-{number}",
                "uid": f"{stage}-{number}",
                "namespace": "ns",
                "creationTimestamp": f"2030-01-01T00:00:0{number}Z",
                "ownerReferences": [{"uid": stage, "controller": True}],
            }
    return Observed(objects, owners, pods, now=NOW)


def let_in(group):
    """The group with all its pods, none of which has a node."""
    group.leader["metadata"]["labels"] |= group.admission()["metadata"]["labels"]
    group.leader["spec"] |= group.admission()["spec"]
    followers = [group.follower(rank) for rank in group.missing_ranks]
    for pod in followers:
        pod["metadata"]["uid"] = pod["metadata"]["name"]
    return replace(group, followers=followers)


def schedule(pod, node, seconds_ago=0):
    condition = {
        "type": "PodScheduled",
        "lastTransitionTime": (NOW - timedelta(seconds=seconds_ago)).isoformat(),
    }
    condition |= {} if node else {"reason": "Unschedulable", "message": "2 Insufficient nvidia.com/gpu"}
    pod["spec"]["nodeName"], pod["status"] = node, {"conditions": [condition]}


def selects(selector, pod):
    labels = pod["metadata"]["labels"]
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in selector.get("matchExpressions", [])
    )


def can_dial(policies, source, target, port):
    """By Kubernetes' rules, within one namespace."""
    specs = [each["spec"] for each in policies if selects(each["spec"]["podSelector"], target)]
    return not specs or any(
        ("from" not in rule or any(selects(peer["podSelector"], source) for peer in rule["from"]))
        and (
            "ports" not in rule
            or any(p["port"] <= port <= p.get("endPort", p["port"]) for p in rule["ports"])
        )
        for spec in specs
        for rule in spec.get("ingress", [])
    )


def network(pipeline):
    objects = rendered(pipeline)
    groups = [let_in(group) for group in groups_in(cluster(objects, leaders=2))]
    policies = [each for each in objects if each["kind"] == "NetworkPolicy"]
    pods = {pod["metadata"]["name"]: pod for group in groups for pod in (group.leader, *group.followers)}
    pods |= {"gateway": pod_of(objects, "gateway"), "stranger": {"metadata": {"labels": {}}}}
    policies += [group.network_policy() for group in groups]
    return lambda target, port: {name for name in pods if can_dial(policies, pods[name], pods[target], port)}


@pytest.mark.parametrize("policies", [False, True])
def test_only_a_groups_own_pods_reach_its_ranks(policies):
    callers = network(split(policies=policies))
    for target in ("prefill-0", "prefill-0-1"):
        assert callers(target, 41234) == callers(target, 7100) == {"prefill-0", "prefill-0-1"}
    assert {"gateway", "decode-1"} <= callers("prefill-0", 7000)
    assert ("stranger" in callers("prefill-0", 7000)) != policies


def test_leaders_stay_open_to_gateways_while_a_stage_goes_back_to_one_node():
    before = rendered(split())
    policies = [each for each in rendered(split(nodes=1), cluster(before)) if each["kind"] == "NetworkPolicy"]
    group = let_in(groups_in(cluster(before))[0])
    assert can_dial([*policies, group.network_policy()], pod_of(before, "gateway"), group.leader, 7000)
    assert "NetworkPolicy" not in {each["kind"] for each in rendered(split(nodes=1))}


def test_nixls_ports_are_open_between_all_nodes_of_the_two_stages_and_no_others():
    callers = network(split(NIXL, policies=True))
    decodes = {"decode-0", "decode-0-1", "decode-1", "decode-1-1"}
    for target in ("prefill-0", "prefill-0-1"):
        assert callers(target, 5600) == callers(target, 6111) == {"prefill-0", "prefill-0-1"} | decodes
        assert callers(target, 41234) == {"prefill-0", "prefill-0-1"}
    assert "prefill-1-1" in callers("decode-0-1", 5700)


def test_nixl_gets_the_pods_address_and_a_stage_that_sets_it_does_not_roll():
    def env(*arguments, **fields):
        return pod_of(rendered(split(*arguments, nodes=1, **fields)), "prefill")["spec"]["containers"][0][
            "env"
        ]

    address = {
        "name": "VLLM_NIXL_SIDE_CHANNEL_HOST",
        "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}},
    }
    assert address in env(NIXL)
    assert address not in env()
    assert env(NIXL, env=[address]) == env(env=[address])


def test_a_follower_has_its_leaders_gpus_and_is_no_replica():
    objects = rendered(split(gpu={"count": 8}, nodes=3))
    group = let_in(groups_in(cluster(objects))[0])
    assert [pod["metadata"]["labels"]["omnistage.io/node-rank"] for pod in group.followers] == ["1", "2"]
    for pod in group.followers:
        assert pod["spec"] == group.leader["spec"]
        assert not selects(find(objects, "Deployment", "decode")["spec"]["selector"], pod)
        assert not selects({"matchLabels": find(objects, "Service", "decode")["spec"]["selector"]}, pod)
    group.followers[0]["metadata"]["deletionTimestamp"] = "now"
    assert group.missing_ranks == [1]
    assert group.follower(1)["metadata"]["name"] != group.followers[0]["metadata"]["name"]


def test_a_stages_groups_ask_for_nodes_one_after_the_other():
    first, second, third = groups_in(cluster(rendered(split()), leaders=3, stages=["decode"]))
    assert admitted([first, second, third], resting=["decode"]) == []
    assert admitted([first, second, third], resting=[]) == [first]
    first = let_in(first)
    schedule(first.leader, "a")
    assert admitted([first, second, third], resting=[]) == [first]
    schedule(first.followers[0], "b")
    assert admitted([first, second, third], resting=[]) == [first, second]


@pytest.mark.parametrize(
    ("nodes", "seconds", "is_refused", "gives_way"),
    [
        (("a", None), 181, False, True),
        ((None, "b"), 181, False, True),
        (("a", None), 119, False, False),
        ((None, None), 999, False, False),
        (("a", "b"), 999, False, False),
        (("a",), 181, True, True),
    ],
)
def test_only_a_group_that_holds_nodes_in_vain_gives_them_back(nodes, seconds, is_refused, gives_way):
    observed = cluster(rendered(split()))
    group = let_in(groups_in(observed)[0])
    del group.followers[len(nodes) - 1 :]
    for pod, node in zip((group.leader, *group.followers), nodes, strict=True):
        schedule(pod, node, seconds)
    assert must_give_way(group, is_refused, 60, observed) == gives_way


@pytest.mark.parametrize(
    ("fields", "least"),
    [
        ({"replicas": 3}, 5),
        ({"replicas": 1}, 0),
        ({"replicas": 4, "disruptionBudget": {"minAvailable": "50%"}}, 6),
        ({"replicas": 2, "disruptionBudget": {"maxUnavailable": 0}}, 4),
    ],
)
def test_a_nodes_drain_takes_no_more_replicas_through_their_followers(fields, least):
    budgets = [each for each in rendered(split(nodes=3, **fields)) if each["kind"] == "PodDisruptionBudget"]
    assert [each["spec"]["minAvailable"] for each in budgets if "follower" in str(each["spec"])] == [
        least
    ] * 2


def test_the_status_gives_the_cause_and_not_the_pod_that_followed_suit():
    objects = rendered(split())
    group = let_in(groups_in(cluster(objects))[0])
    exits = [{"exitCode": 75, "message": "GroupBroken: node 1 was lost"}, {"reason": "OOMKilled"}]
    pods = [group.leader, *group.followers]
    for pod, ended in zip(pods, exits, strict=True):
        pod["status"] = {"containerStatuses": [{"name": "worker", "lastState": {"terminated": ended}}]}
    deployment = find(objects, "Deployment", "decode")
    assert pod_problem(deployment, pods).reason == "OutOfMemory"
    assert "node 1 was lost" in pod_problem(deployment, pods[:1]).message
