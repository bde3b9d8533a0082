"""Control calls and gRPC, through the gateway's Service and with the operator's token."""

import base64

import grpc
import pytest
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto import vllm_engine_pb2_grpc

from e2e.product import code, pipeline, python_stage, wait_ready
from omnistage.client import Control

pytestmark = [pytest.mark.usefixtures("operator"), pytest.mark.timeout(400)]

STAGES = """
from omnistage import Engine, Text, rpc


class Policy(Engine):
    token = 0

    async def generate(self, request):
        yield Text("", token_ids=[self.token])

    @rpc
    def update_weights(self, path):
        self.token = len(path)

    @rpc
    def sleep(self): ...

    @rpc
    def wake(self): ...
"""


def test_a_stage_sleeps_in_its_status_and_a_new_pod_gets_its_weights(cluster, namespace):
    def apply(replicas):
        stage = python_stage("think", "Policy", output="text", replicas=replicas)
        cluster.apply(namespace, code(STAGES), pipeline("rl", stage, gateway={"grpc": True}))
        wait_ready(cluster, namespace, "rl", 120)

    def states():
        return [replica["state"] for replica in control.stages()["think"]]

    def asleep_in_status():
        rows = cluster.get(namespace, "omnipipeline", "rl")["status"]["stages"]
        return next(row for row in rows if row["name"] == "think").get("sleepingReplicas", 0)

    apply(1)
    token = base64.b64decode(cluster.get(namespace, "secret", "rl-secrets")["data"]["control-token"]).decode()
    with (
        cluster.forward(namespace, "rl-gateway", "http") as url,
        cluster.forward(namespace, "rl-gateway", "grpc") as grpc_url,
        grpc.insecure_channel(grpc_url.removeprefix("http://"), [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        control, engine = Control(url, token), vllm_engine_pb2_grpc.VllmEngineStub(channel)
        cluster.wait_for(lambda: states() == ["ready"])
        control.update_weights("/seven_")
        control.sleep()
        held = [engine.Generate(pb.GenerateRequest(text="hi"), timeout=300) for _ in range(4)]
        apply(2)
        cluster.wait_for(lambda: states() == ["sleeping"] * 2 and asleep_in_status() == 2, 90)
        assert not any(call.done() for call in held)
        control.wake()
        assert [list(next(call).complete.output_ids) for call in held] == [[7]] * 4
        assert all(replica["weights"] for replica in control.stages()["think"])
