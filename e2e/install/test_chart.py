"""Other ways to install, and upgrades. test_operator.py has the uninstall and the namespaced install."""

import json

import pytest

from e2e.product import (
    CHART,
    OPERATOR_NAMESPACE,
    RELEASE,
    code,
    install_chart,
    pods_of,
    wait_for_condition,
    wait_for_operator,
)
from e2e.traffic import STAGES, chain, signer

pytestmark = [pytest.mark.usefixtures("operator"), pytest.mark.timeout(600)]

CRD = "crd/omnipipelines.omnistage.io"
API = "apiservice/v1beta1.external.metrics.k8s.io"


def test_helm_3_upgrades_the_crd_and_restarts_no_model_and_plain_manifests_work_too(cluster, namespace):
    def edit(**fields):
        unscheduled = {"spec": {"schedulerName": "none"}}
        stage = signer("a", autoscaling={"maxReplicas": 2}, podTemplate=unscheduled, **fields)
        cluster.apply(namespace, code(STAGES), chain(stage, gateway={"replicas": 0}))
        wait_for_condition(cluster, namespace, "p", "Progressing", "RollingOut", timeout=120)

    def image():
        return cluster.get(namespace, "deployment", "p-a")["spec"]["template"]["spec"]["containers"][0][
            "image"
        ]

    def has_api():
        return cluster.kubectl("get", API, "--ignore-not-found").stdout

    def uninstall(helm):
        helm("uninstall", RELEASE, "-n", OPERATOR_NAMESPACE)
        cluster.wait_for(
            lambda: not cluster.get(OPERATOR_NAMESPACE, "pods")["items"], what="the operator to go"
        )

    edit()
    before, pods = image(), cluster.wait_for(lambda: pods_of(cluster, namespace, "a").keys())
    cluster.wait_for(has_api)
    manifests = cluster.helm(
        "template", RELEASE, CHART, "-n", OPERATOR_NAMESPACE, "--set=crd.install=false"
    ).stdout
    try:
        uninstall(cluster.helm)
        cluster.wait_for(lambda: not has_api(), timeout=120, what="the APIService to go with the chart")
        older = [
            {
                "op": "remove",
                "path": "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/runtimeVersion",
            }
        ]
        cluster.helm3("install", RELEASE, CHART, "-n", OPERATOR_NAMESPACE)
        cluster.kubectl("patch", CRD, "--type=json", "--field-manager=helm", "-p", json.dumps(older))
        cluster.helm3("upgrade", RELEASE, CHART, "-n", OPERATOR_NAMESPACE, "--set=images.tag=next")
        assert "runtimeVersion" in cluster.kubectl("get", CRD, "-o", "json").stdout
        wait_for_operator(cluster)
        cluster.kubectl("delete", "pdb/p-a", "-n", namespace)
        cluster.wait_for(lambda: cluster.get(namespace, "pdb/p-a"), what="a pass of the new operator")
        assert (image(), pods_of(cluster, namespace, "a").keys()) == (before, pods)
        edit(params={"edit": 1})
        assert image() == "omnistage/worker-python:next"

        uninstall(cluster.helm3)
        whole = cluster.helm("template", RELEASE, CHART, "-n", OPERATOR_NAMESPACE).stdout
        cluster.kubectl("apply", "-f", "-", stdin=whole)
        edit(params={"edit": 2})
        assert image() == before
    finally:
        cluster.helm("uninstall", RELEASE, "-n", OPERATOR_NAMESPACE, "--ignore-not-found")
        cluster.kubectl("delete", "-f", "-", "--ignore-not-found", "--cascade=foreground", stdin=manifests)
        install_chart(cluster, "--force-conflicts")
