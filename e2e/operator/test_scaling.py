"""Autoscaling, with the real HPA controller."""

import json
import os
import signal
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import httpx
import pytest

from e2e.product import (
    OPERATOR_NAMESPACE,
    RELEASE,
    code,
    deployment_history,
    install_chart,
    openai_client,
    pods_of,
    restart_operator,
    row_of,
    wait_for_condition,
    wait_ready,
)
from e2e.traffic import STAGES, chain, signatures, signer, traffic

pytestmark = [pytest.mark.usefixtures("operator"), pytest.mark.timeout(480)]

API = "v1beta1.external.metrics.k8s.io"
PROMPT = {"scaleDown": {"stabilizationWindowSeconds": 4}}
NOWHERE = {"podTemplate": {"spec": {"schedulerName": "none"}}}
"""For scenarios that are about counts, and need no process."""


def replicas(cluster, namespace, stage):
    return cluster.get(namespace, "deployment", f"p-{stage}")["spec"]["replicas"]


def counts(states):
    return [count for count, _ in groupby(state["spec"]["replicas"] for state in states)]


def depth(cluster, namespace, stage):
    path = f"/apis/external.metrics.k8s.io/v1beta1/namespaces/{namespace}/omnistage_stage_queue_depth"
    answer = cluster.kubectl("get", "--raw", f"{path}?labelSelector=pipeline%3Dp,stage%3D{stage}")
    (item,) = json.loads(answer.stdout)["items"]
    return int(item["value"].removesuffix("m")) / 1000


def shown_status(cluster, namespace):
    command = [sys.executable, "-m", "omnistage", "status", "-n", namespace]
    env = os.environ | {"KUBECONFIG": str(cluster.kubeconfig)}
    return subprocess.check_output(command, env=env, text=True, timeout=120).splitlines()


def test_the_slow_stage_grows_takes_over_the_backlog_and_shrinks(cluster, namespace):
    scaled = {"autoscaling": {"maxReplicas": 5, "targetQueueDepth": 4, "behavior": PROMPT}}
    # Each request stays in the middle stage until its client hangs up, so the depth is known exactly.
    slow = signer("slow", options={"seconds": 3600}, maxConcurrency=4, **scaled)
    cluster.apply(
        namespace,
        code(STAGES),
        chain(signer("a", **scaled), slow, signer("z", **scaled), gateway={"replicas": 2}),
    )
    wait_ready(cluster, namespace, "p", timeout=180)

    def begin(client):
        messages = [{"role": "user", "content": "hi"}]
        stream = client.chat.completions.create(model="p", messages=messages, stream=True)
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        return stream

    with (
        deployment_history(cluster, namespace, "p-a") as before,
        deployment_history(cluster, namespace, "p-z") as after,
        openai_client(cluster, namespace, "p", timeout=240) as client,
        ThreadPoolExecutor(10) as threads,
        cluster.forward(OPERATOR_NAMESPACE, f"{RELEASE}-operator", "http") as operator,
    ):
        # One replica has four slots and none is ever freed: only new replicas can begin the other six.
        streams = list(threads.map(begin, [client] * 10))
        cluster.wait_for(lambda: depth(cluster, namespace, "slow") == pytest.approx(10, abs=0.05))
        assert depth(cluster, namespace, "a") < 1 > depth(cluster, namespace, "z")
        series = f'omnistage_stage_queue_depth{{namespace="{namespace}",pipeline="p",stage="slow"}} 10.0'
        cluster.wait_for(lambda: series in httpx.get(f"{operator}/metrics", trust_env=False).text)
        row = ["slow", "a", "-", "3/3", "1-5", "10.0"]
        cluster.wait_for(lambda: row in map(str.split, shown_status(cluster, namespace)), timeout=120)
        for stream in streams:
            stream.close()
        cluster.wait_for(lambda: replicas(cluster, namespace, "slow") == 1, timeout=120)
    assert counts(before) == counts(after) == [1]


def test_nothing_scales_down_while_a_pod_is_silent(cluster, namespace):
    # These probes let a frozen gateway stay ready.
    probes = {probe: {"failureThreshold": 1000} for probe in ("readinessProbe", "livenessProbe")}
    gateway = {"podTemplate": {"spec": {"containers": [{"name": "gateway", **probes}]}}}
    cluster.apply(namespace, code(STAGES), chain(signer("a", replicas=2), gateway=gateway))
    wait_ready(cluster, namespace, "p", timeout=180)
    (frozen,) = pods_of(cluster, namespace, "gateway")
    cluster.signal(namespace, frozen, signal.SIGSTOP)
    with cluster.forward(OPERATOR_NAMESPACE, f"{RELEASE}-operator", "http") as operator:
        page = f"{operator}/load/{namespace}/p/a"
        cluster.wait_for(lambda: httpx.get(page, trust_env=False).status_code == 503)

    scaling = {"maxReplicas": 2, "behavior": {"scaleDown": {"stabilizationWindowSeconds": 0}}}
    cluster.apply(namespace, chain(signer("a", autoscaling=scaling), gateway=gateway))
    degraded = wait_for_condition(cluster, namespace, "p", "Degraded", "MetricsMissing")["Degraded"]
    assert f"pod {frozen} does not report its load" in degraded["message"]
    cluster.wait_for(lambda: "FailedGetExternalMetric" in json.dumps(cluster.get(namespace, "hpa", "p-a")))
    assert replicas(cluster, namespace, "a") == 2

    with cluster.forward(OPERATOR_NAMESPACE, f"{RELEASE}-operator", "metrics-api") as url:
        anonymous = ssl.create_default_context()
        anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
        with pytest.raises(httpx.TransportError):
            httpx.get(url.replace("http:", "https:"), verify=anonymous, trust_env=False)
    assert "insecureSkipTLSVerify" not in cluster.get("default", "apiservice", API)["spec"]

    cluster.signal(namespace, frozen, signal.SIGCONT)
    cluster.wait_for(lambda: replicas(cluster, namespace, "a") == 1)
    wait_for_condition(cluster, namespace, "p", "Degraded", "AsExpected")


def test_idle_stages_stop_and_one_request_wakes_them_all_at_once(cluster, namespace):
    def sleepy(**first):
        scaling = {"minReplicas": 0, "maxReplicas": 2, "idleSeconds": 3}
        stages = signer("a", **first), signer("b")
        return chain(*stages, stageDefaults={"autoscaling": scaling}, gateway={"queueTimeoutSeconds": 180})

    cluster.apply(namespace, code(STAGES), sleepy())
    wait_for_condition(cluster, namespace, "p", "Ready", "Serving", timeout=180)
    cluster.wait_for(lambda: replicas(cluster, namespace, "a") == replicas(cluster, namespace, "b") == 0, 120)
    wait_ready(cluster, namespace, "p")

    # The first stage cannot come up until it is let, so the second is woken by demand and not by its turn.
    cluster.apply(namespace, sleepy(**NOWHERE))
    wait_ready(cluster, namespace, "p")
    with openai_client(cluster, namespace, "p", timeout=240) as client, ThreadPoolExecutor(1) as thread:
        answer = thread.submit(signatures, client)
        cluster.wait_for(lambda: row_of(cluster, namespace, "p", "b")["readyReplicas"] == 1, 120)
        assert replicas(cluster, namespace, "a") == 1
        wait_for_condition(cluster, namespace, "p", "Ready", "Serving")
        cluster.apply(namespace, sleepy())
        assert list(answer.result()) == ["a", "b"]


def test_the_count_never_dips(cluster, namespace):
    def settle(**fields):
        cluster.apply(
            namespace, code(STAGES), chain(signer("a", **NOWHERE, **fields), gateway={"replicas": 0})
        )
        wait_for_condition(cluster, namespace, "p", "Progressing", "RollingOut")

    settle(replicas=3)
    with deployment_history(cluster, namespace, "p-a") as states:
        settle(autoscaling={"maxReplicas": 9})
        settle(autoscaling={"maxReplicas": 9, "minReplicas": 4})
        cluster.wait_for(lambda: replicas(cluster, namespace, "a") == 4)
        cluster.kubectl("scale", "-n", namespace, "deployment/p-a", "--replicas=5")
        restart_operator(cluster)
        settle(autoscaling={"maxReplicas": 8}, params={"edited": True})
        settle(replicas=6)
        assert cluster.get(namespace, "hpa")["items"] == []
        settle(autoscaling={"maxReplicas": 9})
    assert counts(states) == [3, 4, 5, 6]


@pytest.mark.long
def test_switching_the_provider_leaves_nothing_behind(cluster, namespace):
    version = {"name": "v1alpha1", "served": True, "storage": True}
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    keda = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "scaledobjects.keda.sh"},
        "spec": {
            "group": "keda.sh",
            "scope": "Namespaced",
            "names": {"kind": "ScaledObject", "plural": "scaledobjects"},
            "versions": [version | {"schema": schema}],
        },
    }
    another = {
        "apiVersion": "apiregistration.k8s.io/v1",
        "kind": "APIService",
        "metadata": {"name": API},
        "spec": {
            "group": "external.metrics.k8s.io",
            "version": "v1beta1",
            "groupPriorityMinimum": 100,
            "versionPriority": 100,
            "service": {"namespace": namespace, "name": "adapter"},
        },
    }

    def state():
        listing = cluster.kubectl(
            "get", "--raw", f"/apis/keda.sh/v1alpha1/namespaces/{namespace}/scaledobjects", check=False
        )
        kinds = [item["kind"] for item in json.loads(listing.stdout or '{"items": []}')["items"]]
        kinds += [item["kind"] for item in cluster.get(namespace, "hpa")["items"]]
        jsonpath = "--output=jsonpath={.spec.service.name}"
        return kinds, cluster.kubectl("get", "apiservice", API, jsonpath, "--ignore-not-found").stdout

    stage = signer("a", autoscaling={"minReplicas": 2, "maxReplicas": 3}, **NOWHERE)
    cluster.apply(namespace, code(STAGES), chain(stage, gateway={"replicas": 0}))
    cluster.wait_for(lambda: state() == (["HorizontalPodAutoscaler"], f"{RELEASE}-operator"))
    try:
        with deployment_history(cluster, namespace, "p-a") as states:
            cluster.apply(namespace, keda)
            cluster.wait_for(lambda: state() == (["ScaledObject"], ""))

            cluster.apply(namespace, another)
            install_chart(cluster, "--set=autoscaling.provider=builtin")
            degraded = wait_for_condition(cluster, namespace, "p", "Degraded", "MetricsMissing")["Degraded"]
            assert f"{namespace}/adapter already serves" in degraded["message"]
            assert state() == (["HorizontalPodAutoscaler"], "adapter")

            cluster.kubectl("delete", "apiservice", API)
            cluster.wait_for(lambda: state() == (["HorizontalPodAutoscaler"], f"{RELEASE}-operator"))
            install_chart(cluster, "--set=autoscaling.provider=external")
            cluster.wait_for(lambda: state() == (["HorizontalPodAutoscaler"], ""), timeout=120)
        assert counts(states) == [2]
    finally:
        cluster.kubectl("delete", "crd/scaledobjects.keda.sh", f"apiservice/{API}", "--ignore-not-found")
        install_chart(cluster, "--reset-values")


@pytest.mark.long
def test_steady_traffic_does_not_make_the_count_flap(cluster, namespace):
    scaling = {"maxReplicas": 6, "targetQueueDepth": 4, "behavior": PROMPT}
    slow = signer("slow", options={"seconds": 1}, maxConcurrency=4, autoscaling=scaling)
    cluster.apply(namespace, code(STAGES), chain(signer("a"), slow, gateway={"replicas": 2}))
    wait_ready(cluster, namespace, "p", timeout=180)
    with (
        traffic(cluster, namespace, clients=11) as answers,
        deployment_history(cluster, namespace, "p-slow") as states,
    ):
        cluster.wait_for(lambda: len(answers) >= 600, timeout=300)
    assert counts(states) in ([1, 3], [1, 2, 3])
