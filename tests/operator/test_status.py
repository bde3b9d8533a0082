from dataclasses import replace

import pytest

from omnistage_operator.observed import Observed, Reports
from omnistage_operator.status.compute import status_of
from omnistage_operator.status.events import condition_news
from omnistage_operator.status.problems import Problem
from tests.operator.clusters import document, pod_of, rendered, running

PIPELINE = document("z", "a")
OBJECTS = rendered(PIPELINE)
THEN, NOW = "2030-01-01T00:00:00Z", "2030-01-02T00:00:00Z"
GATED = "ModelError: cannot load the model 'm': it is gated; give a token in HF_TOKEN"
CYCLE = Problem("InvalidSpec", "the inputs form a cycle")


def summary(observed, refusal=None, pipeline=PIPELINE):
    conditions = status_of(pipeline, observed, refusal, NOW)["conditions"]
    return [f"{condition['status']} {condition['reason']}" for condition in conditions]


def with_a(**status):
    pods = [pod_of(OBJECTS, "gateway"), pod_of(OBJECTS, "z"), pod_of(OBJECTS, "a", ready=False, **status)]
    return Observed(OBJECTS, pods=pods)


def container(**fields):
    return {"containerStatuses": [{"name": "worker", "image": "some:image", **fields}]}


def test_a_settled_pipeline():
    status = status_of(PIPELINE, running(OBJECTS), None, NOW)
    assert summary(running(OBJECTS)) == ["True Serving", "False Complete", "False AsExpected"]
    assert [row["name"] for row in status["stages"]] == ["z", "a"]
    assert (status["readyStages"], status["gateway"]["readyReplicas"]) == ("2/2", 1)


def test_a_stage_that_loads_is_no_problem():
    assert summary(with_a()) == ["False Starting", "True RollingOut", "False AsExpected"]
    assert "stage 'a'" in status_of(PIPELINE, with_a(), None, NOW)["conditions"][0]["message"]


def test_a_refused_spec_is_ready_only_if_an_earlier_one_serves():
    assert summary(Observed(), CYCLE) == ["False InvalidSpec", "False Blocked", "True InvalidSpec"]
    assert summary(running(OBJECTS), CYCLE) == [
        "True ServingPreviousSpec",
        "False Blocked",
        "True InvalidSpec",
    ]


def test_a_removed_stage_that_still_runs_keeps_the_pipeline_progressing():
    shorter = rendered(document("z"))
    draining = pod_of(OBJECTS, "gateway")
    draining["metadata"]["deletionTimestamp"] = THEN
    observed = Observed(shorter, pods=[*running(shorter).pods, draining])
    assert summary(observed, pipeline=document("z"))[1] == "True Pruning"


def test_no_replicas_is_not_ready():
    stopped = document("a", replicas=0)
    assert summary(Observed(rendered(stopped)), pipeline=stopped)[0] == "False ScaledToZero"


@pytest.mark.parametrize(
    ("status", "reason", "words"),
    [
        (
            {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": "no gpu"}]},
            "Unschedulable",
            "no gpu",
        ),
        (container(state={"waiting": {"reason": "ImagePullBackOff"}}), "ImagePullFailed", "some:image"),
        (
            container(state={"waiting": {"reason": "CreateContainerConfigError", "message": "no secret"}}),
            "ContainerNotCreated",
            "no secret",
        ),
        (container(state={"terminated": {"reason": "OOMKilled"}}), "OutOfMemory", "resources.limits.memory"),
        (
            container(state={"terminated": {"message": "OutOfMemoryError: CUDA out of memory."}}),
            "OutOfMemory",
            "CUDA out of memory",
        ),
        (
            container(state={"terminated": {"exitCode": 69, "message": GATED}}),
            "ModelUnavailable",
            "stage 'a': cannot load the model 'm': it is gated; give a token in `hubTokenSecretRef`",
        ),
        (container(state={"terminated": {"exitCode": 1, "message": GATED}}), "Crashing", "it is gated"),
        (
            container(
                state={"running": {}}, lastState={"terminated": {"exitCode": 1, "message": "a\nfatal\n"}}
            ),
            "Crashing",
            "code 1 (fatal)",
        ),
    ],
)
def test_a_pod_that_cannot_run_is_explained(status, reason, words):
    result = status_of(PIPELINE, with_a(**status), None, NOW)
    ready, _, degraded = result["conditions"]
    assert ready["reason"] == degraded["reason"] == result["stages"][1]["reason"] == reason
    assert degraded["message"].startswith("stage 'a': ")
    assert words in degraded["message"]


@pytest.mark.parametrize(
    ("ended", "words"),
    [
        ({"phase": "Succeeded"}, "kubectl describe pod a-pod"),
        ({"phase": "Failed", "reason": "Evicted", "message": "The node was low on memory."}, "low on memory"),
    ],
)
def test_an_eviction_shows_until_the_pod_in_its_place_is_ready(ended, words):
    conditions = [{"type": "PodReadyToStartContainers", "status": "False", "lastTransitionTime": THEN}]
    conditions += [{"type": "PodScheduled", "status": "True", "lastTransitionTime": NOW}]  # another clock
    evicted = pod_of(OBJECTS, "a", conditions=conditions, **ended)
    evicted["metadata"]["creationTimestamp"] = "2029-01-01T00:00:00Z"

    def degraded(**other):
        pods = [evicted, pod_of(OBJECTS, "a", **other)]
        return status_of(PIPELINE, Observed(OBJECTS, pods=pods), None, NOW)["conditions"][2]

    assert degraded(ready=False, startTime=THEN)["reason"] == "Evicted"
    assert words in degraded(ready=False, startTime=THEN)["message"]
    assert degraded(ready=True, startTime=THEN)["reason"] == "AsExpected"
    assert degraded(ready=False, startTime=NOW)["reason"] == "AsExpected"


def test_time_alone_changes_nothing_and_makes_no_news():
    before = PIPELINE | {"status": status_of(PIPELINE, running(OBJECTS), CYCLE, THEN)}
    status = status_of(before, running(OBJECTS), CYCLE, NOW)
    assert status == before["status"]
    assert list(condition_news(before, status)) == []


def test_a_change_moves_only_its_own_transition_time_and_is_news():
    before = PIPELINE | {"status": status_of(PIPELINE, running(OBJECTS), None, THEN)}
    status = status_of(before, with_a(), None, NOW)
    assert [condition["lastTransitionTime"] for condition in status["conditions"]] == [NOW, NOW, THEN]
    assert [(news.reason, news.is_warning) for news in condition_news(before, status)] == [("NotReady", True)]


def test_a_stage_that_wakes_from_zero_is_ready_unless_it_fails_or_has_never_served():
    pipeline = document("a", autoscaling={"minReplicas": 0, "maxReplicas": 2})
    objects = rendered(pipeline)

    def ready(*pods, was_ready=True):
        observed = Observed(objects, pods=[pod_of(objects, "gateway"), *pods], was_ready=was_ready)
        return summary(observed, pipeline=pipeline)[0]

    assert ready(pod_of(objects, "a", ready=False)) == "True Serving"
    assert ready(pod_of(objects, "a", ready=False), was_ready=False) == "False Starting"
    assert (
        ready(pod_of(objects, "a", False, **container(state={"terminated": {"exitCode": 1}})))
        == "False Crashing"
    )


def test_sleeping_replicas_are_shown_and_silence_matters_only_to_an_autoscaled_stage():
    reports = Reports(sleeping={"a": 1}, silent={"a": "pod x is silent"})
    status = status_of(PIPELINE, replace(running(OBJECTS), reports=reports), None, NOW)
    assert [(row.get("sleepingReplicas"), row.get("reason")) for row in status["stages"]] == [
        (None, None),
        (1, None),
    ]
    scaled = document("a", autoscaling={"maxReplicas": 2}, spec={"gateway": {"replicas": 1}})
    observed = replace(running(rendered(scaled)), reports=reports)
    assert summary(observed, pipeline=scaled) == ["True Serving", "False Complete", "True MetricsMissing"]
