"""omnistage as a user meets it: the chart, a pipeline and its gateway."""

import json
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest

CHART = Path(__file__).parent.parent / "charts" / "omnistage"
RELEASE = "omnistage"
OPERATOR_NAMESPACE = "omnistage-system"


@pytest.fixture(scope="session")
def operator(cluster):
    """The chart, installed for the whole cluster in a namespace that enforces `restricted`."""
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    metadata = {"name": OPERATOR_NAMESPACE, "labels": labels}
    cluster.apply(OPERATOR_NAMESPACE, {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    install_chart(cluster)


def install_chart(cluster, *options):
    cluster.helm("upgrade", "--install", RELEASE, CHART, "-n", OPERATOR_NAMESPACE, *options)
    wait_for_operator(cluster)


def restart_operator(cluster):
    cluster.kubectl("delete", "pods", "-n", OPERATOR_NAMESPACE, "--all", "--grace-period=1")
    wait_for_operator(cluster)


def wait_for_operator(cluster):
    cluster.kubectl("wait", "--for=condition=Established", "crd/omnipipelines.omnistage.io")
    deployment = f"deployment/{RELEASE}-operator"
    cluster.kubectl("rollout", "status", "-n", OPERATOR_NAMESPACE, deployment, "--timeout=90s")

    def has_leader():
        pods = cluster.get(OPERATOR_NAMESPACE, "pods", "-l", "omnistage.io/leader")["items"]
        return any("deletionTimestamp" not in pod["metadata"] for pod in pods)

    cluster.wait_for(has_leader)


def pipeline(name, *stages, **spec):
    """With one gateway, unless it says otherwise."""
    if "autoscaling" not in spec.get("gateway", {}):
        spec["gateway"] = {"replicas": 1} | spec.get("gateway", {})
    return {
        "apiVersion": "omnistage.io/v1alpha1",
        "kind": "OmniPipeline",
        "metadata": {"name": name},
        "spec": {"stages": list(stages), **spec},
    }


def code(source):
    """The ConfigMap from which `python_stage` imports."""
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "code"},
        "data": {"stages.py": source},
    }


def python_stage(name, class_name, options=None, **fields):
    engine = {"class": f"stages:{class_name}", "configMapRef": {"name": "code"}, "options": options or {}}
    return {"name": name, "python": engine, **fields}


def apply_file(cluster, namespace, path):
    cluster.kubectl("apply", "-n", namespace, "-f", path)


def wait_for_condition(cluster, namespace, name, kind, reason, timeout=60):
    """Returns the pipeline's conditions by type, once the operator has judged its latest spec so."""

    def judged():
        found = cluster.get(namespace, "omnipipeline", name)
        status = found.get("status", {})
        assert status.get("observedGeneration") == found["metadata"]["generation"], "an older generation"
        conditions = {condition["type"]: condition for condition in status["conditions"]}
        assert conditions[kind]["reason"] == reason, json.dumps(status["conditions"], indent=1)
        return conditions

    return cluster.wait_for(judged, timeout, what=f"{name} to have {kind} with the reason {reason}")


def wait_ready(cluster, namespace, name, timeout=90):
    """Until every pod runs the latest spec and the pipeline serves."""
    conditions = wait_for_condition(cluster, namespace, name, "Progressing", "Complete", timeout)
    assert conditions["Ready"]["status"] == "True", conditions["Ready"]


def pods_of(cluster, namespace, stage):
    """By name, without those that are leaving."""
    found = cluster.get(namespace, "pods", "-l", f"omnistage.io/stage={stage}")["items"]
    return {pod["metadata"]["name"]: pod for pod in found if "deletionTimestamp" not in pod["metadata"]}


def row_of(cluster, namespace, name, stage):
    rows = cluster.get(namespace, "omnipipeline", name).get("status", {}).get("stages", [])
    return next((row for row in rows if row["name"] == stage), {})


@contextmanager
def deployment_history(cluster, namespace, name):
    """Yields a list, which afterwards holds every state that the Deployment was in meanwhile."""
    path = f"/apis/apps/v1/namespaces/{namespace}/deployments?fieldSelector=metadata.name={name}"
    listing = json.loads(cluster.kubectl("get", "--raw", path).stdout)
    states = listing["items"]
    yield states
    watch = f"{path}&watch=1&timeoutSeconds=1&resourceVersion={listing['metadata']['resourceVersion']}"
    changes = cluster.kubectl("get", "--raw", watch).stdout.splitlines()
    states += [json.loads(change)["object"] for change in changes]


@contextmanager
def openai_client(cluster, namespace, name, timeout=60):
    """With no retries, so that no failure is hidden."""
    with (
        cluster.forward(namespace, f"{name}-gateway", "http") as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=timeout) as client,
    ):
        yield client


def ask(client, model, question):
    answer = client.chat.completions.create(model=model, messages=[{"role": "user", "content": question}])
    return answer.choices[0].message.content
