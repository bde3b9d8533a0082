"""From the graph a -> old to a -> new, step by step."""

from dataclasses import replace

from omnistage_operator.kinds import title_of
from omnistage_operator.observed import Observed, stage_of, stages_needed_by
from omnistage_operator.prune import prunable
from tests.operator.clusters import document, find, pod_of, rendered, running

OLD, NEW = rendered(document("a", "old")), rendered(document("a", "new"))


def graph_given(observed, **last):
    gateway = find(rendered(document("a", "new", **last), observed), "Deployment", "gateway")
    return stages_needed_by(gateway["spec"]["template"])


def old_and(*pods):
    return replace(running(OLD), pods=[*running(OLD).pods, *pods])


def after_the_switch(*pods, replica_sets=()):
    kept = [obj for obj in OLD if title_of(obj) not in map(title_of, NEW)]
    return Observed(NEW + kept, replica_sets, [*running(NEW).pods, *pods])


def pruned(observed):
    return {(obj["kind"], stage_of(obj)) for obj in prunable(NEW, observed)}


def test_the_gateway_keeps_its_graph_until_the_new_stage_is_ready():
    waiting = old_and(pod_of(NEW, "new", ready=False))
    gateway = find(rendered(document("a", "new"), waiting), "Deployment", "gateway")
    assert gateway == find(OLD, "Deployment", "gateway")
    assert graph_given(old_and(pod_of(NEW, "new"))) == ["a", "new"]


def test_a_ready_pod_of_another_revision_is_not_enough():
    assert graph_given(old_and(pod_of(NEW, "new")), params={"edited": True}) == ["a", "old"]


def test_a_stage_with_no_replicas_is_not_waited_for():
    assert graph_given(old_and(), replicas=0) == ["a", "new"]


def test_a_graph_that_does_not_serve_is_not_kept():
    pods = [pod_of(OLD, "gateway"), pod_of(OLD, "a"), pod_of(OLD, "old", ready=False)]
    assert graph_given(Observed(OLD, pods=pods)) == ["a", "new"]


def test_nothing_is_pruned_while_an_old_gateway_drains():
    draining = pod_of(OLD, "gateway")
    draining["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z"
    assert pruned(after_the_switch(draining)) == set()


def test_nothing_is_pruned_while_an_old_gateway_could_still_be_made():
    replica_set = {"spec": {"replicas": 1, "template": pod_of(OLD, "gateway")}}
    assert pruned(after_the_switch(replica_sets=[replica_set])) == set()


def test_then_the_stage_goes_and_its_config_stays_for_its_last_pod():
    evicted = pod_of(OLD, "gateway", phase="Failed")
    assert pruned(after_the_switch(evicted, pod_of(OLD, "old"))) == {
        ("Deployment", "old"),
        ("Service", "old"),
        ("ConfigMap", "gateway"),
    }
