"""How fast the operator acts, on the test cluster: `make bench-operator`."""

import json
import re
import signal
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import click
import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from e2e.cluster.client import Cluster
from e2e.cluster.launch import local_cluster
from e2e.product import OPERATOR_NAMESPACE, RELEASE, code, install_chart, openai_client, wait_ready
from e2e.traffic import STAGES, chain, signer

HPA_PERIOD = 2
MEASURED = ("operator", "kube-apiserver", "etcd", "kube-controller-manager")


def seconds_until(condition: Callable[[], bool], timeout: float = 600, poll: float = 0.05) -> float:
    started = time.monotonic()
    while not condition():
        if time.monotonic() - started > timeout:
            raise TimeoutError
        time.sleep(poll)
    return time.monotonic() - started


def replicas(cluster: Cluster) -> int:
    path = "/apis/apps/v1/namespaces/default/deployments/p-a/scale"
    return int(json.loads(cluster.kubectl("get", "--raw", path).stdout)["spec"].get("replicas", 0))


def seconds_to_grow(cluster: Cluster, requests: int) -> float:
    """From sending requests that stay in the stage, until its Deployment asks for more pods."""

    def begin(client: Any) -> Any:
        return client.chat.completions.create(
            model="p", messages=[{"role": "user", "content": "hi"}], stream=True
        )

    before = replicas(cluster)
    with (
        openai_client(cluster, "default", "p", timeout=300) as client,
        ThreadPoolExecutor(requests) as threads,
    ):
        client.models.list()
        streams = [threads.submit(begin, client) for _ in range(requests)]
        seconds = seconds_until(lambda: replicas(cluster) > before)
        for stream in streams:
            stream.result().close()
    return seconds


def scaling(cluster: Cluster) -> None:
    bounds: dict[str, Any] = {"maxReplicas": 2, "targetQueueDepth": 4, "idleSeconds": 2}
    bounds["behavior"] = {"scaleDown": {"stabilizationWindowSeconds": 0}}
    for least, requests, what, target in ((1, 8, "load step", HPA_PERIOD + 5), (0, 1, "wake from zero", 2)):
        stage = signer("a", options={"seconds": 3600}, autoscaling=bounds | {"minReplicas": least})
        cluster.apply("default", code(STAGES), chain(stage))
        cluster.wait_for(lambda: replicas(cluster) == least, timeout=180)  # noqa: B023
        wait_ready(cluster, "default", "p", timeout=180)
        cluster.kubectl("wait", "--for=condition=Available", "apiservice/v1beta1.external.metrics.k8s.io")
        click.echo(f"{what}: {seconds_to_grow(cluster, requests):.1f} s (target {target} s)")
    cluster.kubectl("delete", "omnipipeline/p")


def takeover(cluster: Cluster) -> None:
    """From freezing the leader, until the API server gets a queue depth again and a stage is woken."""
    install_chart(cluster, "--set=operator.replicas=2")
    bounds = {"minReplicas": 0, "maxReplicas": 2, "idleSeconds": 2}
    cluster.apply("default", code(STAGES), chain(signer("a", autoscaling=bounds)))
    wait_ready(cluster, "default", "p", timeout=180)
    cluster.wait_for(lambda: replicas(cluster) == 0, timeout=180)
    metric = "/apis/external.metrics.k8s.io/v1beta1/namespaces/default/omnistage_stage_queue_depth"

    def has_depth() -> bool:
        return not cluster.kubectl("get", "--raw", metric, "--request-timeout=1s", check=False).returncode

    seconds_until(has_depth)
    leader = cluster.get(OPERATOR_NAMESPACE, "lease", f"{RELEASE}-operator")["spec"]["holderIdentity"]
    with ThreadPoolExecutor(2) as threads:
        cluster.signal(OPERATOR_NAMESPACE, leader, signal.SIGSTOP)
        woken, read = threads.submit(seconds_to_grow, cluster, 1), threads.submit(seconds_until, has_depth)
        click.echo(
            f"takeover: {woken.result():.1f} s to wake, {read.result():.1f} s to a depth (target 20 s)"
        )
    cluster.signal(OPERATOR_NAMESPACE, leader, signal.SIGCONT)
    cluster.kubectl("delete", "omnipipeline/p")
    install_chart(cluster, "--reset-values")


def api_calls(cluster: Cluster) -> Counter[str]:
    """Of all clients so far, by the API server's own count."""
    calls: Counter[str] = Counter()
    lines = cluster.kubectl("get", "--raw", "/metrics").stdout.splitlines()
    page = "\n".join(line for line in lines if line.startswith("apiserver_request_total"))
    for family in text_string_to_metric_families(page):
        for _, labels, value, *_ in family.samples:
            verb = "dry run" if labels["dry_run"] else labels["verb"].lower()
            calls[verb] += int(value)
    return calls


def cpu_milliseconds() -> Counter[str]:
    """Of the cluster's processes so far."""
    used: Counter[str] = Counter()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            name = "operator" if "operator" in process.cmdline() else process.name()
            if name in MEASURED:
                used[name] += round(1000 * sum(process.cpu_times()[:2]))
    return used


def reconciling(cluster: Cluster, count: int) -> None:
    """Three stages each, with no pods: the operator's work is the objects."""
    stages = [signer(name, replicas=0) for name in "abc"]
    documents = [
        chain(*stages, gateway={"replicas": 0}) | {"metadata": {"name": f"p{n}"}} for n in range(count)
    ]
    calls, used, started = api_calls(cluster), cpu_milliseconds(), time.monotonic()
    cluster.apply("default", code(STAGES), *documents)
    settled = '--for=jsonpath={.status.conditions[?(@.type=="Progressing")].reason}=Complete'
    cluster.kubectl("wait", f"omnipipeline/p{count - 1}", settled, "--timeout=600s", timeout=610)
    reasons = '--output=jsonpath={.items[*].status.conditions[?(@.type=="Progressing")].reason}'
    seconds_until(
        lambda: cluster.kubectl("get", "omnipipelines", reasons).stdout.count("Complete") == count, poll=1
    )
    click.echo(f"{count} pipelines: {time.monotonic() - started:.0f} s (target 60 s for 200)")
    spent = ", ".join(f"{name} {ms / 1000:.1f} s" for name, ms in (cpu_milliseconds() - used).most_common())
    click.echo(f"  CPU time: {spent}")
    made = ", ".join(f"{number} {verb}" for verb, number in (api_calls(cluster) - calls).most_common())
    click.echo(f"  API calls, with those of Kubernetes' controllers: {made}")
    with cluster.forward(OPERATOR_NAMESPACE, f"{RELEASE}-operator", "http") as url:
        page = httpx.get(f"{url}/metrics", trust_env=False, timeout=60).text
    memory = float(re.findall(r"^process_resident_memory_bytes (.+)", page, re.MULTILINE)[0])
    click.echo(f"  the operator's memory: {memory / 1e6:.0f} MB (target 300 MB)")


@click.command()
@click.option("--pipelines", default=200, show_default=True)
@click.option("--only", type=click.Choice(["scaling", "takeover", "reconciling"]))
def main(pipelines: int, only: str | None) -> None:
    with local_cluster() as cluster:
        cluster.kubectl("create", "namespace", OPERATOR_NAMESPACE)
        install_chart(cluster)
        if only in (None, "scaling"):
            scaling(cluster)
        if only in (None, "takeover"):
            takeover(cluster)
        if only in (None, "reconciling"):
            reconciling(cluster, pipelines)


if __name__ == "__main__":
    main()
