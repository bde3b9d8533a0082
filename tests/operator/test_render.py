import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from omnistage.spec.base import NAME_PATTERN
from omnistage.spec.configs import GatewayConfig, WorkerConfig
from omnistage_operator.client.kinds import title_of
from omnistage_operator.client.yaml_text import to_yaml
from omnistage_operator.images import Images
from omnistage_operator.names import object_name, pipeline_label
from omnistage_operator.observed import Observed
from tests.operator.clusters import document, find, rendered

VOICE = Path(__file__).parents[2] / "examples/voice.yaml"
FROM_CONFIG_MAP = {"class": "m:C", "configMapRef": {"name": "code"}}


def pod_spec(objects, stage="a"):
    return find(objects, "Deployment", stage)["spec"]["template"]["spec"]


def restarted(before, after):
    templates = [obj["spec"]["template"] for obj in before if obj["kind"] == "Deployment"]
    deployments = (obj for obj in after if obj["kind"] == "Deployment")
    return {obj["metadata"]["name"] for obj in deployments if obj["spec"]["template"] not in templates}


def test_each_pod_mounts_a_config_that_its_process_can_read():
    objects = rendered(document("a", "b"))
    for stage, file, model in (
        ("a", "worker.json", WorkerConfig),
        ("gateway", "gateway.json", GatewayConfig),
    ):
        config, pod = find(objects, "ConfigMap", stage), pod_spec(objects, stage)
        assert model.model_validate_json(config["data"][file]).pipeline == "p"
        assert config["immutable"]
        assert {"name": "config", "configMap": {"name": config["metadata"]["name"]}} in pod["volumes"]
        assert f"/etc/omnistage/{file}" in pod["containers"][0]["command"]


def test_a_gpu_stage_gets_a_limit_a_selector_tolerations_and_shared_memory():
    gpu = {"count": 2, "resource": "nvidia.com/mig-1g.10gb", "nodeSelector": {"pool": "big"}}
    objects = rendered(
        document("cpu", "a", gpu=gpu, resources={"limits": {"cpu": 2}, "requests": {"cpu": 0.5}})
    )
    pod = pod_spec(objects)
    assert pod["containers"][0]["resources"] == {
        "limits": {"cpu": "2", "nvidia.com/mig-1g.10gb": "2"},
        "requests": {"cpu": "0.5", "memory": "8Gi"},
    }
    assert pod["nodeSelector"] == {"pool": "big"}
    assert [item["key"] for item in pod["tolerations"]] == ["nvidia.com/gpu", "nvidia.com/mig-1g.10gb", "sku"]
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}} in pod["volumes"]
    assert not {"tolerations", "nodeSelector"} & set(pod_spec(objects, "cpu"))


@pytest.mark.parametrize(
    ("fields", "image"),
    [
        ({}, "r.example/o/worker-python:7"),
        ({"python": None, "piper": {"voice": "v"}, "output": "audio"}, "r.example/o/worker-piper:7"),
        ({"python": None, "vllm": {"model": "m"}}, "r.example/o/worker-vllm-cpu:7"),
        ({"python": None, "vllm": {"model": "m"}, "gpu": {}}, "r.example/o/worker-vllm:7"),
        ({"image": "mine:1"}, "mine:1"),
        ({"spec": {"runtimeVersion": "6"}}, "r.example/o/worker-python:6"),
    ],
)
def test_the_image_follows_the_engine_and_the_gpu(fields, image):
    pod = pod_spec(rendered(document("a", **fields), images=Images("r.example/o/", "7", "Always", ("key",))))
    assert (pod["containers"][0]["image"], pod["containers"][0]["imagePullPolicy"]) == (image, "Always")
    assert pod["imagePullSecrets"] == [{"name": "key"}]


def test_the_pod_template_comes_last_but_cannot_change_what_selects_the_pod():
    template = {
        "metadata": {"labels": {"team": "x", "omnistage.io/stage": "other"}},
        "spec": {
            "containers": [{"name": "worker", "env": [{"name": "A", "value": "template"}]}],
            "volumes": [{"name": "cache", "persistentVolumeClaim": {"claimName": "models"}}],
            "securityContext": {"runAsUser": None},
        },
    }
    env = [{"name": "A", "value": "env"}, {"name": "HOME", "value": "/tmp"}]
    objects = rendered(document("a", env=env, podTemplate=template))
    pod, labels = (
        pod_spec(objects),
        find(objects, "Deployment", "a")["spec"]["template"]["metadata"]["labels"],
    )
    values = {variable["name"]: variable.get("value") for variable in pod["containers"][0]["env"]}
    assert (values["A"], values["HOME"]) == ("template", "/tmp")
    assert template["spec"]["volumes"][0] in pod["volumes"]
    assert "runAsUser" not in pod["securityContext"]
    assert (labels["team"], labels["omnistage.io/stage"]) == ("x", "a")


@pytest.mark.parametrize(
    "junk", [{"spec": 3}, {"metadata": []}, {"spec": {"containers": "x", "volumes": None}}]
)
def test_a_senseless_pod_template_is_left_for_the_api_server_to_refuse(junk):
    assert rendered(document("a", podTemplate=junk, spec={"gateway": {"podTemplate": junk}}))


@pytest.mark.parametrize(
    ("edit", "deployments"),
    [
        ({"replicas": 5}, set()),
        ({"autoscaling": {"maxReplicas": 5}, "rollout": {"maxSurge": 2}}, set()),
        ({"spec": {"networkPolicy": {"enabled": True}}}, set()),
        ({"params": {"temperature": 0}}, {"p-b"}),
        ({"inputs": ["a", "request"]}, {"p-gateway"}),
        ({"spec": {"servedModelNames": ["other"]}}, {"p-gateway"}),
    ],
)
def test_an_edit_restarts_only_what_it_must(edit, deployments):
    assert restarted(rendered(document("a", "b")), rendered(document("a", "b", **edit))) == deployments


def test_editing_the_code_restarts_its_stage_and_relabelling_it_does_not():
    def with_code(source, **labels):
        config = {"metadata": {"labels": labels}, "data": {"m.py": source}}
        return rendered(document("a", "b", python=FROM_CONFIG_MAP), Observed(code={"code": config}))

    assert restarted(with_code("x = 1"), with_code("x = 2")) == {"p-b"}
    assert restarted(with_code("x = 1"), with_code("x = 1", team="x")) == set()


@given(
    st.from_regex(r"[a-z0-9]([-a-z0-9.]{0,200}[a-z0-9])?", fullmatch=True),
    st.from_regex(r"[a-z0-9]([-a-z0-9]{0,60}[a-z0-9])?", fullmatch=True),
)
def test_names_and_labels_are_valid_and_distinct(pipeline, stage):
    name, label = object_name(pipeline, stage), pipeline_label(pipeline)
    assert re.fullmatch(NAME_PATTERN, name)
    assert name[0].isalpha()
    assert max(len(name), len(label)) <= 63
    assert re.fullmatch(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?", label)
    assert name not in (object_name(pipeline, f"{stage}x"), object_name(f"{pipeline}x", stage))
    assert label != pipeline_label(f"{pipeline}x")


@pytest.mark.parametrize("text", ["y", "N", "1e3", "123e456789", "0o17", "on", "123", "null"])
def test_text_that_kubectl_would_take_for_another_type_is_quoted(text):
    assert to_yaml([[text]]) in (f'- "{text}"\n', f"- '{text}'\n")


def test_the_command_prints_the_objects_without_the_operator_extra():
    program = (
        "import sys; sys.modules.update(kopf=None, kubernetes=None); from omnistage.cli import main; main()"
    )
    command = [sys.executable, "-c", program, "render", "-f", "-"]
    result = subprocess.run(command, input=VOICE.read_text(), capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    objects = list(yaml.safe_load_all(result.stdout))
    assert objects == rendered(yaml.safe_load(VOICE.read_text()))
    assert {"deployment/voice-think", "service/voice-gateway"} <= set(map(title_of, objects))


def test_the_kubelet_does_not_wait_for_a_stuck_process_to_drain():
    for name in ("a", "gateway"):
        [container] = pod_spec(rendered(document("a")), name)["containers"]
        assert container["livenessProbe"]["terminationGracePeriodSeconds"] == 15


def test_no_process_is_pid_1_which_would_miss_a_sigterm_while_it_starts():
    for name in ("a", "gateway"):
        assert pod_spec(rendered(document("a")), name)["shareProcessNamespace"] is True


def test_the_kubelet_gives_a_leaving_pod_longer_than_a_request_may_take():
    pipeline = document("a")
    pipeline["spec"]["gateway"] = {"requestTimeoutSeconds": 900}
    for name in ("a", "gateway"):
        assert pod_spec(rendered(pipeline), name)["terminationGracePeriodSeconds"] == 915


@pytest.mark.parametrize("fields", [{}, {"colocateWith": "a"}])
def test_a_silent_worker_is_borne_for_its_stuck_seconds(fields):
    objects = rendered(document("a", "b", stuckSeconds=1000, **fields))
    probe = pod_spec(objects, "a" if fields else "b")["containers"][0]["livenessProbe"]
    assert 1000 <= probe["timeoutSeconds"] * probe["failureThreshold"] < 1010


@pytest.mark.parametrize(("playground", "more"), [(True, ["/", "/playground"]), (False, [])])
def test_a_route_publishes_the_api_and_the_playground_alone_with_no_time_limit(playground, more):
    route = {"parentRefs": [{"name": "public", "sectionName": "https"}], "hostnames": ["voice.example.com"]}
    gateway = {"route": route, "playground": playground, "service": {"port": 80}}
    objects = rendered(document("a", spec={"gateway": gateway}))
    spec = find(objects, "HTTPRoute", "gateway")["spec"]
    (rule,) = spec.pop("rules")
    assert spec == route
    assert [match["path"]["value"] for match in rule["matches"]] == [
        "/v1",
        "/openapi.json",
        "/tokenize",
        "/detokenize",
        *more,
    ]
    assert rule["backendRefs"] == [{"name": "p-gateway", "port": 80}]
    assert "p-gateway" in [obj["metadata"]["name"] for obj in objects if obj["kind"] == "Service"]
    assert rule["timeouts"] == {"request": "0s"}
