import pytest

from omnistage_operator.events import condition_news
from omnistage_operator.observed import Observed
from omnistage_operator.problems import Problem
from omnistage_operator.status import status_of
from tests.operator.clusters import document, pod_of, rendered, running

PIPELINE = document("z", "a")
OBJECTS = rendered(PIPELINE)
THEN, NOW = "2030-01-01T00:00:00Z", "2030-01-02T00:00:00Z"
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
    assert summary(running(OBJECTS), pipeline=document("z"))[1] == "True Pruning"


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
