"""The operator, as the chart's pod and under the chart's RBAC."""

import json

import httpx
import pytest

from e2e.product import (
    OPERATOR_NAMESPACE,
    RELEASE,
    ask,
    code,
    install_chart,
    openai_client,
    pipeline,
    python_stage,
    wait_for_condition,
    wait_ready,
)

pytestmark = [pytest.mark.usefixtures("operator"), pytest.mark.timeout(300)]

STAGES = """
from omnistage import Engine, Text

class Append(Engine):
    def __init__(self, suffix):
        self.suffix = suffix

    async def generate(self, request):
        async for chunk in request.input:
            yield Text(chunk.text)
        yield Text(self.suffix)
"""
OWNED = "deployments,services,configmaps,serviceaccounts,roles,rolebindings"


def append(name, **fields):
    return python_stage(name, "Append", {"suffix": f" {name}"}, **fields)


def chain(*names, **last):
    inputs = ["request", *names]
    stages = [append(name, inputs=[source]) for name, source in zip(names, inputs, strict=False)]
    stages[-1] |= {"output": "text", **last}
    return pipeline("echo", *stages)


def idle(name, stage="only", **fields):
    """A pipeline with no pods, for scenarios that are about its objects."""
    return pipeline(name, append(stage, output="text", **({"replicas": 0} | fields)), gateway={"replicas": 0})


def start(cluster, namespace, document):
    cluster.apply(namespace, code(STAGES), document)
    wait_ready(cluster, namespace, document["metadata"]["name"])


def start_idle(cluster, namespace, document):
    cluster.apply(namespace, code(STAGES), document)
    wait_for_condition(cluster, namespace, document["metadata"]["name"], "Progressing", "Complete")


def answer(cluster, namespace):
    with openai_client(cluster, namespace, "echo") as client:
        return ask(client, "echo", "hi")


def versions(cluster, namespace, kinds=OWNED, selector="omnistage.io/pipeline"):
    items = cluster.get(namespace, kinds, "-l", selector)["items"]
    return {
        f"{item['kind']}/{item['metadata']['name']}": item["metadata"]["resourceVersion"] for item in items
    }


def pods(cluster, namespace, stage):
    return set(versions(cluster, namespace, "pods", f"omnistage.io/stage={stage}"))


def event_reasons(cluster, namespace, name):
    events = cluster.get(namespace, "events", f"--field-selector=involvedObject.name={name}")["items"]
    return [event["reason"] for event in events]


def test_a_pipeline_becomes_ready_serves_and_goes_with_its_objects(cluster, namespace):
    start(cluster, namespace, chain("one", "two"))

    assert answer(cluster, namespace) == "hi one two"
    status = cluster.get(namespace, "omni", "echo")["status"]
    assert [(row["name"], row["readyReplicas"]) for row in status["stages"]] == [("one", 1), ("two", 1)]
    assert status["url"] == f"http://echo-gateway.{namespace}.svc:8000/v1"
    table = cluster.kubectl("get", "omni", "-n", namespace, "--no-headers").stdout
    assert table.split()[:5] == ["echo", "True", "2/2", "Serving", "False"]
    cluster.wait_for(lambda: {"Applied", "Ready"} <= set(event_reasons(cluster, namespace, "echo")))

    cluster.kubectl("delete", "omni", "echo", "-n", namespace)
    cluster.wait_for(lambda: not versions(cluster, namespace), timeout=90, what="the objects to go")
    assert cluster.get(namespace, "configmap", "code")


def test_a_gpu_stage_runs_on_a_gpu_node_or_says_why_not(cluster, namespace):
    gpu = {"count": 2, "nodeSelector": {"kubernetes.io/hostname": "gpu-1"}}
    start(cluster, namespace, chain("cpu", "gpu", gpu=gpu))
    placed = cluster.get(namespace, "pods")["items"]
    nodes = {pod["metadata"]["labels"]["omnistage.io/stage"]: pod["spec"]["nodeName"] for pod in placed}
    assert nodes["gpu"] == "gpu-1"
    assert nodes["cpu"].startswith("cpu-")

    cluster.apply(namespace, chain("cpu", "gpu", gpu={"count": 64}))
    conditions = wait_for_condition(cluster, namespace, "echo", "Degraded", "Unschedulable")
    assert "stage 'gpu'" in conditions["Degraded"]["message"]
    assert "Insufficient nvidia.com/gpu" in conditions["Degraded"]["message"]
    assert conditions["Ready"]["status"] == "True"


def test_drift_is_repaired(cluster, namespace):
    start_idle(cluster, namespace, idle("echo"))
    wanted = cluster.get(namespace, "deployment", "echo-only")["spec"]
    objects = set(versions(cluster, namespace))

    cluster.kubectl("set", "image", "-n", namespace, "deployment/echo-only", "worker=other")
    cluster.wait_for(lambda: cluster.get(namespace, "deployment", "echo-only")["spec"] == wanted, 20)
    cluster.kubectl("set", "env", "-n", namespace, "deployment/echo-only", "ADDED=by-hand")
    cluster.wait_for(lambda: cluster.get(namespace, "deployment", "echo-only")["spec"] == wanted, 20)
    ports = cluster.get(namespace, "service", "echo-gateway")["spec"]["ports"]
    moved = json.dumps([{"op": "replace", "path": "/spec/ports/0/port", "value": 9}])
    cluster.kubectl("patch", "-n", namespace, "service/echo-gateway", "--type=json", "-p", moved)
    cluster.wait_for(lambda: cluster.get(namespace, "service", "echo-gateway")["spec"]["ports"] == ports, 20)
    cluster.kubectl("label", "-n", namespace, "service/echo-only", "omnistage.io/pipeline-")
    cluster.wait_for(lambda: set(versions(cluster, namespace)) == objects, 20)
    cluster.kubectl("delete", OWNED, "-n", namespace, "-l", "omnistage.io/pipeline", "--wait=false")
    cluster.wait_for(lambda: set(versions(cluster, namespace)) == objects, 20)


def test_a_restart_and_what_other_controllers_add_are_not_drift(cluster, namespace):
    start_idle(cluster, namespace, idle("echo"))
    target = ("-n", namespace, "deployment/echo-only")
    cluster.kubectl("rollout", "restart", *target)
    cluster.kubectl("set", "env", *target, "--field-manager=injector", "INJECTED=1")
    wanted = cluster.get(namespace, "deployment", "echo-only")["spec"]

    cluster.kubectl("set", "env", *target, "ADDED=by-hand")
    cluster.wait_for(lambda: cluster.get(namespace, "deployment", "echo-only")["spec"] == wanted, 20)
    assert "kubectl.kubernetes.io/restartedAt" in wanted["template"]["metadata"]["annotations"]
    assert "INJECTED" in json.dumps(wanted)


def test_a_graph_edit_waits_for_its_stages_restarts_no_other_and_prunes(cluster, namespace):
    start(cluster, namespace, chain("one", "old"))
    untouched, gateways = pods(cluster, namespace, "one"), pods(cluster, namespace, "gateway")

    cluster.apply(namespace, chain("one", "new", image="omnistage/no-such-image:1"))
    wait_for_condition(cluster, namespace, "echo", "Degraded", "ImagePullFailed")
    assert answer(cluster, namespace) == "hi one old"
    assert pods(cluster, namespace, "gateway") == gateways

    cluster.apply(namespace, chain("one", "new"))
    wait_ready(cluster, namespace, "echo")
    assert answer(cluster, namespace) == "hi one new"
    assert pods(cluster, namespace, "one") == untouched
    cluster.wait_for(lambda: not versions(cluster, namespace, selector="omnistage.io/stage=old"))
    assert len(versions(cluster, namespace, "configmaps", "omnistage.io/stage=gateway")) == 1


def test_a_bad_update_leaves_the_pipeline_serving(cluster, namespace):
    start(cluster, namespace, chain("one", "two"))
    before = versions(cluster, namespace)
    cycle = pipeline("echo", append("one", inputs=["two"]), append("two", inputs=["one"], output="text"))
    misspelt = chain("one", "two", podTemplate={"spec": {"nodeSelctor": {"a": "b"}}})
    misspelt["spec"]["stages"][0]["replicas"] = 2  # a good change, which must wait for the rest
    too_little = chain("one", "two", resources={"requests": {"cpu": 2}, "limits": {"cpu": 0.5}})
    no_code = chain("one", "two", python={"class": "a:B", "configMapRef": {"name": "absent"}})

    for document, reason, words in (
        (cycle, "InvalidSpec", ["stage 'one', spec.stages[0].inputs", "cycle"]),
        (misspelt, "ObjectRefused", ["stage 'two'", "nodeSelctor"]),
        (too_little, "ObjectRefused", ["stage 'two'", "resources.requests"]),
        (no_code, "CodeNotFound", ["stage 'two', python.configMapRef", "'absent'"]),
    ):
        cluster.apply(namespace, document)
        ready = wait_for_condition(cluster, namespace, "echo", "Degraded", reason)["Ready"]
        assert (ready["status"], ready["reason"]) == ("True", "ServingPreviousSpec")
        assert all(word in ready["message"] for word in words), ready["message"]
        assert versions(cluster, namespace) == before
    assert answer(cluster, namespace) == "hi one two"

    cluster.apply(namespace, chain("one", "two"))
    wait_for_condition(cluster, namespace, "echo", "Degraded", "AsExpected")


def test_editing_the_code_rolls_the_stage_and_broken_code_leaves_the_old_serving(cluster, namespace):
    start(cluster, namespace, chain("one"))

    cluster.apply(namespace, code("raise RuntimeError('a slip of the pen')"))
    degraded = wait_for_condition(cluster, namespace, "echo", "Degraded", "Crashing")["Degraded"]
    assert "a slip of the pen" in degraded["message"]
    assert answer(cluster, namespace) == "hi one"

    cluster.apply(namespace, code(STAGES.replace("chunk.text", "chunk.text.upper()")))
    wait_ready(cluster, namespace, "echo")
    cluster.wait_for(lambda: len(pods(cluster, namespace, "one")) == 1)
    assert answer(cluster, namespace) == "HI one"


def test_another_pipelines_objects_are_never_taken_over(cluster, namespace):
    start_idle(cluster, namespace, idle("a-b", "c"))
    before = versions(cluster, namespace)

    cluster.apply(namespace, idle("a", "b-c"))
    ready = wait_for_condition(cluster, namespace, "a", "Ready", "NameConflict")["Ready"]
    assert "exists and belongs to OmniPipeline 'a-b'" in ready["message"]
    assert versions(cluster, namespace) == before


def test_a_name_that_no_service_could_have_works(cluster, namespace):
    start(cluster, namespace, pipeline(f"2.5-{'long' * 60}", append("s" * 63, output="text")))


def test_a_restarted_operator_writes_nothing_to_a_settled_pipeline(cluster, namespace):
    start_idle(cluster, namespace, idle("echo", resources={"requests": {"cpu": 0.5, "memory": "1024Mi"}}))

    def state():
        version = cluster.get(namespace, "omni", "echo")["metadata"]["resourceVersion"]
        return version, versions(cluster, namespace), event_reasons(cluster, namespace, "echo")

    before = state()
    install_chart(cluster, "--set=operator.podAnnotations.restarted=for-a-test")
    # Passes start in order, so once a later pipeline has settled, the first has had its pass.
    start_idle(cluster, namespace, idle("later"))
    cluster.kubectl("delete", "omni", "later", "-n", namespace, "--cascade=foreground")
    assert state() == before


def test_uninstalling_keeps_pipelines_and_a_namespaced_operator_takes_them_on(cluster, namespace):
    start_idle(cluster, namespace, idle("echo"))
    account = f"--as=system:serviceaccount:{OPERATOR_NAMESPACE}:{RELEASE}-operator"
    try:
        cluster.helm("uninstall", RELEASE, "-n", OPERATOR_NAMESPACE)
        cluster.wait_for(
            lambda: not cluster.get(OPERATOR_NAMESPACE, "pods")["items"], what="the operator to go"
        )
        assert "Deployment/echo-only" in versions(cluster, namespace)
        cluster.apply(namespace, idle("echo", "other"))

        install_chart(cluster, f"--set-json=watchNamespaces={json.dumps([namespace])}")
        cluster.wait_for(lambda: "Deployment/echo-only" not in versions(cluster, namespace))
        assert "Deployment/echo-other" in versions(cluster, namespace)
        elsewhere = cluster.kubectl(
            "auth", "can-i", "list", "configmaps", "-n", "default", account, check=False
        )
        assert elsewhere.stdout.strip() == "no"
    finally:
        install_chart(cluster, "--reset-values")


@pytest.mark.long
def test_a_route_waits_for_the_gateway_api_and_goes_when_it_is_taken_out(cluster, namespace):
    """The CRD is a stand-in with no schema."""
    group, schema = (
        "gateway.networking.k8s.io",
        {"type": "object", "x-kubernetes-preserve-unknown-fields": True},
    )
    crd = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"httproutes.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": "HTTPRoute", "plural": "httproutes"},
            "versions": [
                {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
            ],
        },
    }

    def apply(**gateway):
        stage = {
            "name": "a",
            "output": "text",
            "replicas": 0,
            "openai": {"baseUrl": "http://llm/v1", "model": "m"},
        }
        head = {"apiVersion": "omnistage.io/v1alpha1", "kind": "OmniPipeline", "metadata": {"name": "p"}}
        cluster.apply(namespace, head | {"spec": {"stages": [stage], "gateway": {"replicas": 0} | gateway}})

    def routes():
        return cluster.kubectl(
            "get", "--raw", f"/apis/{group}/v1/namespaces/{namespace}/httproutes", check=False
        ).stdout

    apply(route={"parentRefs": [{"name": "public"}]})
    cluster.wait_for(lambda: "install the Gateway API" in str(cluster.get(namespace, "omnipipeline/p")))
    try:
        cluster.apply(namespace, crd)
        cluster.wait_for(lambda: '"p-gateway"' in routes(), timeout=120)
        apply()
        cluster.wait_for(lambda: '"items":[]' in routes())
    finally:
        cluster.kubectl("delete", f"crd/httproutes.{group}", "--ignore-not-found")


def test_a_load_balancer_publishes_the_api_alone(cluster, namespace):
    document = chain("a")
    document["spec"]["gateway"]["service"] = {"type": "LoadBalancer"}
    start(cluster, namespace, document)
    assert answer(cluster, namespace) == "hi a"
    inside = next(
        each["metadata"]["name"]
        for each in cluster.get(namespace, "services")["items"]
        if "pods" in each["metadata"]["name"]
    )
    paths = ("/", "/readyz", "/metrics", "/load", "/%6coad", "/control/stages")
    for service, statuses in (("echo-gateway", [404] * 4), (inside, [200, 200, 200, 401])):
        with cluster.forward(namespace, service, "http") as url:
            assert [httpx.get(url + path).status_code for path in paths] == [200, 200, *statuses]
