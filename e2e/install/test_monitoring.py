"""Every query that the chart ships, run by a real Prometheus that scrapes a pipeline under load."""

import json
import math
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

import httpx
import openai
import psutil
import pytest
import yaml

from e2e.cluster.client import CommandError
from e2e.cluster.tools import tool
from e2e.product import (
    CHART,
    OPERATOR_NAMESPACE,
    RELEASE,
    code,
    openai_client,
    pipeline,
    python_stage,
    restart_operator,
    wait_ready,
)

STAGES = """
import asyncio
import numpy as np
from omnistage import Audio, Engine, Text

class Think(Engine):
    deterministic = True

    async def generate(self, request):
        async for chunk in request.input:
            for word in chunk.text.split():
                await asyncio.sleep(float(word))
                yield Text(word)

class Speak(Engine):
    async def generate(self, request):
        async for chunk in request.input:
            yield Audio(np.zeros(240, "f4"), 24_000)
"""


@pytest.fixture(scope="module")
def shipped():
    values = "--set=monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true"
    command = [tool("helm"), "template", RELEASE, CHART, values, "--set=monitoring.labels.team=speech"]
    objects = yaml.safe_load_all(subprocess.check_output(command))
    return {
        (o["kind"], o["metadata"]["name"]): o
        for o in objects
        if o and "team" in o["metadata"].get("labels", {})
    }


@contextmanager
def prometheus(folder, jobs, rules):
    (folder / "rules.yaml").write_text(yaml.safe_dump(rules))
    config = {"global": {"scrape_interval": "1s"}, "rule_files": ["rules.yaml"], "scrape_configs": jobs}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    command = [tool("prometheus"), "--web.listen-address=127.0.0.1:0"]
    with subprocess.Popen(command, cwd=folder) as process, httpx.Client(timeout=60) as client:

        @cache
        def port():
            sockets = psutil.Process(process.pid).net_connections()
            listening = [socket.laddr.port for socket in sockets if socket.status == psutil.CONN_LISTEN]
            assert listening, "Prometheus has not started"
            return listening[0]

        def query(expression):
            reply = client.post(f"http://127.0.0.1:{port()}/api/v1/query", data={"query": expression})
            assert reply.is_success, reply.text
            return [row for row in reply.json()["data"]["result"] if not math.isnan(float(row["value"][1]))]

        try:
            yield query
        finally:
            process.kill()


def target(url, monitor, pod):
    """What the PodMonitor's own rules make of this pod, as the Prometheus Operator would write them."""
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    labels = {
        f"__meta_kubernetes_pod_label_{re.sub('[./-]', '_', k)}": v
        for k, v in pod["metadata"]["labels"].items()
    }
    (port,) = (
        port["name"] for port in pod["spec"]["containers"][0]["ports"] if port["containerPort"] == 8000
    )
    labels |= {"__meta_kubernetes_pod_container_port_name": port, "namespace": pod["metadata"]["namespace"]}
    assert endpoint.get("port", port) == port
    rules = [
        {re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", key): value for key, value in rule.items()}
        for rule in endpoint.get("relabelings", [])
    ]
    return {
        "job_name": pod["metadata"]["name"],
        "honor_labels": endpoint.get("honorLabels", False),
        "static_configs": [{"targets": [url.removeprefix("http://")], "labels": labels}],
        "relabel_configs": rules,
    }


@pytest.mark.timeout(600)
def test_every_panel_has_data_and_every_alert_can_fire(cluster, operator, namespace, shipped, tmp_path):
    think = python_stage("think", "Think", output="text", maxConcurrency=1)
    speak = python_stage("speak", "Speak", inputs=["think"], output="audio")
    limits = {"maxQueuedRequests": 1, "requestTimeoutSeconds": 8}
    cluster.apply(namespace, code(STAGES), pipeline("watched", think, speak, gateway=limits))
    wait_ready(cluster, namespace, "watched", timeout=180)
    selector = shipped["PodMonitor", f"{RELEASE}-operator"]["spec"]["selector"]["matchLabels"]
    spec = {"selector": selector, "ports": [{"name": "http", "port": 8000}]}
    cluster.apply(
        OPERATOR_NAMESPACE,
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "scrape"}, "spec": spec},
    )
    rules = shipped["PrometheusRule", RELEASE]["spec"]
    dashboard = json.loads(shipped["ConfigMap", f"{RELEASE}-dashboard"]["data"]["omnistage.json"])
    alerts = {rule["alert"]: rule["expr"] for rule in rules["groups"][0]["rules"]}
    leaderless = alerts.pop("OmnistageOperatorDown")
    ungated = [alerts.pop(name) for name in ("OmnistageGatewaysDown", "OmnistageDegraded")]
    queries = set(alerts.values())
    for panel in dashboard["panels"]:
        for expression in (each["expr"] for each in panel["targets"]):
            expression = expression.replace("$namespace", namespace).replace("$pipeline", "watched")
            queries.add(expression.replace("$__rate_interval", "5m"))

    def pod_of(namespace, labels):
        return cluster.get(namespace, "pods", "-l", ",".join(f"{k}={v}" for k, v in labels.items()))["items"][
            0
        ]

    with ExitStack() as stack:
        url = stack.enter_context(cluster.forward(OPERATOR_NAMESPACE, "scrape", "http"))
        jobs = [
            target(url, shipped["PodMonitor", f"{RELEASE}-operator"], pod_of(OPERATOR_NAMESPACE, selector))
        ]
        pods = {
            stage: pod_of(namespace, {"omnistage.io/stage": stage}) for stage in ("gateway", "think", "speak")
        }
        for stage, pod in pods.items():
            url = stack.enter_context(cluster.forward(namespace, f"watched-{stage}", "http"))
            jobs.append(target(url, shipped["PodMonitor", f"{RELEASE}-pipelines"], pod))
        query = stack.enter_context(prometheus(tmp_path, jobs, rules))
        client = stack.enter_context(openai_client(cluster, namespace, "watched"))
        clients = stack.enter_context(ThreadPoolExecutor(4))
        cluster.wait_for(lambda: len(query("up == 1")) == 4, 60)
        ours = f'and on (namespace) up{{namespace="{namespace}"}}'
        assert not query(leaderless)
        assert not any(query(f"({expression}) {ours}") for expression in ungated)

        def ask(pauses):
            messages = [{"role": "user", "content": pauses}]
            with suppress(openai.APIError):
                list(
                    client.chat.completions.create(
                        model="watched", messages=messages, modalities=["text", "audio"], stream=True
                    )
                )

        def answered(subject=""):
            queries.difference_update([expression for expression in queries if query(expression)])
            assert not (left := [expression for expression in queries if subject in expression]), left
            return True

        def crowd():
            """Speech with gaps, and a full queue."""
            wait([clients.submit(ask, "0 0.2 0.2") for _ in range(4)])
            return answered("underruns") and answered('status="429"')

        def outage():
            """A request whose replica is lost, which then waits for the restart, and times out."""
            slow = clients.submit(ask, "0 30")
            while not wait([slow], 0.3).done:
                if query('omnistage_worker_slots_busy{stage="think"} > 0'):
                    with suppress(CommandError):  # it is down already
                        cluster.signal(namespace, pods["think"]["metadata"]["name"], signal.SIGKILL)
                with suppress(AssertionError):
                    answered()
            return answered()

        cluster.wait_for(crowd, 120)
        cluster.wait_for(outage, 240)

        nowhere = {"podTemplate": {"spec": {"nodeSelector": {"none": "such"}}}}
        cluster.apply(namespace, pipeline("homeless", think | {"replicas": 0}, gateway=nowhere))
        cluster.wait_for(lambda: all(query(f"({expression}) {ours}") for expression in ungated), 60)
        cluster.kubectl("delete", "-n", OPERATOR_NAMESPACE, "service", "scrape")
        restart_operator(cluster)
        cluster.wait_for(lambda: query(leaderless), 60)
