"""No single point of failure by default, a pipeline's labels, disruption budgets, and what is published."""

from dataclasses import replace

import pytest

from omnistage.spec.configs import PUBLIC_PORT
from omnistage.spec.faults import InvalidPipeline
from omnistage_operator.observed import Observed, Reports
from tests.operator.clusters import document, find, rendered


def replicas(objects, stage):
    return find(objects, "Deployment", stage)["spec"]["replicas"]


def test_a_conductor_has_a_twin_and_the_default_resources_but_no_gpu():
    defaults = {"resources": {"requests": {"memory": "9Gi"}, "limits": {"cpu": 3, "rdma/ib": 1}}, "gpu": {}}
    omni = document("a", python=None, vllmOmni={"model": "m", "stage": "s"}, spec={"stageDefaults": defaults})
    objects = rendered(omni)
    (container,) = find(objects, "Deployment", "conductor")["spec"]["template"]["spec"]["containers"]
    assert container["resources"] == {"requests": {"memory": "9Gi"}, "limits": {"cpu": "3"}}
    assert (replicas(objects, "conductor"), replicas(objects, "gateway")) == (2, 2)


@pytest.mark.parametrize(
    ("stage", "gateway", "count"),
    [
        ({}, {}, 1),
        ({"replicas": 2}, {}, 2),
        ({"autoscaling": {"maxReplicas": 3}}, {}, 2),
        ({"replicas": 2}, {"replicas": 1}, 1),
    ],
)
def test_a_stage_with_a_spare_replica_gets_a_spare_gateway(stage, gateway, count):
    assert replicas(rendered(document("a", spec={"gateway": gateway}, **stage)), "gateway") == count


def test_labels_reach_every_object_and_pod_but_not_those_that_tools_go_by():
    ours = {"team": "speech", "acme.com/cost": "7", "app.kubernetes.io/part-of": "shop"}
    tools = ["app.kubernetes.io/instance", "helm.sh/chart", "kustomize.toolkit.fluxcd.io/name"]
    tools += ["applyset.kubernetes.io/part-of", "omnistage.io/layout", "app.kubernetes.io/version"]
    labelled = document("a")
    labelled["metadata"]["labels"] = ours | dict.fromkeys(tools, "theirs")
    objects = rendered(labelled)
    for each in [*objects, *(obj["spec"]["template"] for obj in objects if obj["kind"] == "Deployment")]:
        assert each["metadata"]["labels"].items() >= ours.items()
        assert "theirs" not in each["metadata"]["labels"].values()
    assert not ours.keys() & find(objects, "Deployment", "a")["spec"]["selector"]["matchLabels"].keys()


def test_a_disruption_budget_replaces_the_default_whole():
    spec = {"stageDefaults": {"disruptionBudget": {"maxUnavailable": "50%"}}}
    objects = rendered(document("a", "b", spec=spec, disruptionBudget={"minAvailable": 2}))
    budgets = [find(objects, "PodDisruptionBudget", name)["spec"] for name in ("a", "b", "gateway")]
    assert [(each.get("minAvailable"), each.get("maxUnavailable")) for each in budgets] == [
        (None, "50%"),
        (2, None),
        (None, 1),
    ]
    with pytest.raises(InvalidPipeline, match="either"):
        rendered(document("a", disruptionBudget={"minAvailable": 1, "maxUnavailable": 1}))


def test_a_published_service_leads_to_the_public_port_unless_the_gateways_have_none():
    def served(type_, observed=None):
        objects = rendered(document("a", spec={"gateway": {"service": {"type": type_}}}), observed)
        (service,) = (obj for obj in objects if obj["kind"] == "Service" and "type" in obj["spec"])
        return service["spec"]["ports"][0]["targetPort"], Observed(objects)

    assert [served(type_)[0] for type_ in ("ClusterIP", "NodePort")] == ["http", PUBLIC_PORT]
    target, old = served("LoadBalancer", Observed(reports=Reports(has_public_port=False)))
    assert target == served("LoadBalancer", old)[0] == "http"
    assert served("LoadBalancer", replace(old, reports=Reports(has_public_port=True)))[0] == PUBLIC_PORT
