"""Secrets, identities, volumes and NetworkPolicies."""

from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from omnistage.routing.failure import Failure
from omnistage.routing.plan import plan_chat
from omnistage.spec.pipeline import OmniPipeline
from omnistage.transport.codec import mask_of
from omnistage_operator.client.kinds import SERVICE
from omnistage_operator.observed import Observed
from omnistage_operator.render.network import readers_of
from omnistage_operator.scaling.fleet import Fleet
from tests.operator.clusters import document, find, pod_of, rendered, running

KINDS = ["text", "audio", "image"]
POLICIES = {"networkPolicy": {"enabled": True, "extraIngress": [{"ports": [{"port": 9}]}]}}


def container(objects, stage):
    return pod_of(objects, stage)["spec"]["containers"][0]


def env(objects, stage):
    variables = container(objects, stage)["env"]
    return {each["name"]: each.get("value") or each["valueFrom"]["secretKeyRef"] for each in variables}


def admitted(objects, stage):
    rules = find(objects, "NetworkPolicy", stage)["spec"]["ingress"]
    edges = (rule for rule in rules if rule["ports"][0]["port"] == 7000)
    return {
        name for rule in edges for name in rule["from"][0]["podSelector"]["matchExpressions"][0]["values"]
    }


def test_every_pod_gets_the_stream_secret_and_only_gateways_the_control_token():
    objects = rendered(document("a"))
    secret = {"name": "p-secrets", "key": "stream-secret"}
    assert (
        env(objects, "a")["OMNISTAGE_STREAM_SECRET"]
        == env(objects, "gateway")["OMNISTAGE_STREAM_SECRET"]
        == secret
    )
    assert env(objects, "gateway")["OMNISTAGE_CONTROL_TOKEN"] == secret | {"key": "control-token"}
    assert "OMNISTAGE_CONTROL_TOKEN" not in env(objects, "a")
    assert not any(obj["kind"] == "Secret" for obj in objects)


def test_grpc_adds_its_port():
    objects = rendered(document("a", spec={"gateway": {"grpc": True}}))
    assert {"name": "grpc", "containerPort": 50051} in container(objects, "gateway")["ports"]
    assert [port["port"] for port in Observed(objects).named(SERVICE, "p-gateway")["spec"]["ports"]] == [
        8000,
        50051,
    ]


def test_a_read_only_cache_is_used_offline():
    variables = env(rendered(document("a", spec={"modelCache": {"claimName": "m", "readOnly": True}})), "a")
    assert (variables["HF_HUB_CACHE"], variables["HF_HUB_OFFLINE"]) == ("/models/huggingface/hub", "1")


def test_gateways_can_write_to_their_storage_beside_their_keys():
    gateway = {"storage": {"claimName": "kept"}, "apiKeysSecretRef": {"name": "keys"}}
    objects = rendered(document("a", spec={"gateway": gateway}))
    pod = Observed(objects).deployment("gateway")["spec"]["template"]["spec"]
    mounts = {mount["mountPath"]: mount for mount in pod["containers"][0]["volumeMounts"]}
    volumes, variables = {volume["name"]: volume for volume in pod["volumes"]}, env(objects, "gateway")
    data, keys = mounts[variables["OMNISTAGE_DATA_DIR"]], mounts[variables["OMNISTAGE_API_KEYS_PATH"]]
    assert volumes[data["name"]]["persistentVolumeClaim"] == {"claimName": "kept"}
    assert volumes[keys["name"]]["secret"]["secretName"] == "keys"
    assert (data.get("readOnly"), pod["securityContext"]["fsGroup"]) == (None, 65532)


def test_a_conductor_finds_its_members_and_gets_no_gpu():
    pipeline = document(
        "thinker", python=None, vllmOmni={"model": "m", "stage": "thinker"}, gpu={}, spec=POLICIES
    )
    objects = rendered(pipeline)
    assert container(objects, "thinker")["image"].startswith("omnistage/worker-vllm-omni:")
    conductor = container(objects, "conductor")
    assert conductor["image"].startswith("omnistage/worker-vllm-omni-cpu:")
    assert conductor["resources"].keys() == {"requests"}
    assert conductor["command"][-2:] == container(objects, "gateway")["command"][-2:]
    assert pod_of(objects, "conductor")["spec"]["serviceAccountName"] == "p-conductor"
    assert find(objects, "Role", "conductor")["rules"][0]["resources"] == ["endpointslices"]
    assert pod_of(objects, "gateway")["metadata"]["annotations"]["omnistage.io/stages"] == "conductor,thinker"
    assert "conductor" in admitted(objects, "thinker")


def test_a_caller_finds_the_stages_that_it_calls_and_they_admit_it_and_each_other():
    pipeline = document("a", spec=POLICIES, calls=["x", "y"])
    engine = {"python": {"class": "m:C"}}
    pipeline["spec"]["stages"] += [
        {"name": "x", "autoscaling": {"maxReplicas": 2}} | engine,
        {"name": "y"} | engine,
    ]
    objects = rendered(pipeline)
    assert pod_of(objects, "a")["spec"]["automountServiceAccountToken"]
    assert "--selector" in container(objects, "a")["command"]
    assert not pod_of(objects, "x")["spec"]["automountServiceAccountToken"]
    assert (admitted(objects, "a"), admitted(objects, "x")) == ({"gateway"}, {"gateway", "a", "x", "y"})
    assert Fleet.of(Observed(objects)).conducted["x"] == ["a"]


def test_a_stage_admits_its_readers_and_those_that_its_chunks_reach_by_passing_a_stage():
    pipeline = document("a", "b", "c", spec=POLICIES)
    objects = rendered(pipeline)
    assert [admitted(objects, stage) for stage in "abc"] == [{"gateway", "b"}, {"gateway", "c"}, {"gateway"}]
    assert find(objects, "NetworkPolicy", "a")["spec"]["ingress"][-1] == {"ports": [{"port": 9}]}
    pipeline["spec"]["stages"][1]["accepts"] = ["text"]
    assert admitted(rendered(pipeline), "a") == {"gateway", "b", "c"}


def test_the_old_graphs_edges_stay_open_while_its_gateways_live():
    old = rendered(document("a", "old", spec=POLICIES))
    assert admitted(rendered(document("a", "new", spec=POLICIES), running(old)), "a") == {
        "gateway",
        "old",
        "new",
    }


@settings(max_examples=60, deadline=None)
@given(st.data())
def test_no_plan_needs_an_edge_that_the_policies_forbid(data):
    pipeline = document(*"abcde")
    for place, stage in enumerate(pipeline["spec"]["stages"]):
        stage["accepts"] = data.draw(st.lists(st.sampled_from(KINDS), min_size=1, unique=True))
        stage["inputs"] = data.draw(
            st.lists(st.sampled_from(["request", *"abcde"[:place]]), min_size=1, unique=True)
        )
    graph = OmniPipeline.model_validate(pipeline).graph
    readers = readers_of(graph)
    for kinds in (kinds for count in (1, 2, 3) for kinds in combinations(KINDS, count)):
        try:
            plan = plan_chat(graph, mask_of(kinds), ["text"])
        except Failure:
            continue
        assert all(step.consumers.keys() <= readers[step.node.name] for step in plan)
