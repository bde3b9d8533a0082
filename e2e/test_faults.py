"""Requests outlive a pod that is killed, frozen or cut off, and nothing stays behind."""

import json
import secrets
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from e2e import gated_stages, product

pytestmark = pytest.mark.timeout(500)

STAGES = ("first", "second", "third")
WORDS = 12
HALF = WORDS // 2
FAULTS = {
    "SIGKILL": lambda cluster, *pod: cluster.signal(*pod, signal.SIGKILL),
    "SIGSTOP": lambda cluster, *pod: cluster.signal(*pod, signal.SIGSTOP),
    "partition": lambda cluster, *pod: cluster.partition(*pod),
}
CURES = {
    "SIGKILL": lambda cluster, *pod: None,
    "SIGSTOP": lambda cluster, *pod: cluster.signal(*pod, signal.SIGCONT),
    "partition": lambda cluster, *pod: cluster.heal(*pod),
}


class Call:
    """A streamed request, read in a thread."""

    def __init__(self, rig, stage, at):
        self.name, self.text = secrets.token_hex(4), ""
        self.words = [f"{self.name}-{number}" for number in range(WORDS)]
        self._gates = rig.gates
        order = {"name": self.name, "stage": stage, "at": at}
        self.finish_reason = rig.threads.submit(self._read, rig.client, order)

    def _read(self, client, order):
        events = client.chat.completions.create(
            model="chain",
            messages=[{"role": "user", "content": " ".join(self.words)}],
            metadata={"order": json.dumps(order)},
            stream=True,
        )
        for event in events:
            self.text += event.choices[0].delta.content or ""
        return event.choices[0].finish_reason

    def pods(self, stage):
        """Where the stage has run this request, in order."""
        runs = self._gates / f"{self.name}.{stage}"
        return runs.read_text().split() if runs.exists() else []

    def open(self):
        (self._gates / f"{self.name}.open").touch()

    def check_whole(self):
        words = self.words
        for stage in STAGES:
            said = ""
            for word in words:
                said += gated_stages.step(stage, said, word)
            words = said.split()
        assert (self.finish_reason.result(150), self.text) == ("stop", said)


class Rig:
    """Three stages in a row, each with two replicas of two slots."""

    def __init__(self, cluster, gates, stack):
        self.cluster, self.gates = cluster, gates
        self.namespace = namespace = f"faults-{secrets.token_hex(2)}"
        cluster.kubectl("create", "namespace", namespace)
        stack.callback(cluster.kubectl, "delete", "namespace", namespace, "--wait=false")
        pod = {
            "containers": [{"name": "worker", "volumeMounts": [{"name": "gates", "mountPath": "/gates"}]}],
            "volumes": [{"name": "gates", "hostPath": {"path": str(gates)}}],
        }
        fields = {"replicas": 2, "maxConcurrency": 2, "drainSeconds": 0, "podTemplate": {"spec": pod}}
        stages = [
            product.python_stage(name, "Gated", {"stage": name}, inputs=[source], **fields)
            for source, name in zip(("request", *STAGES), STAGES, strict=False)
        ]
        stages[-1]["output"] = "text"
        pipeline = product.pipeline("chain", *stages, gateway={"queueTimeoutSeconds": 150})
        cluster.apply(namespace, product.code(Path(gated_stages.__file__).read_text()), pipeline)
        product.wait_ready(cluster, namespace, "chain", timeout=240)
        self.client = stack.enter_context(product.openai_client(cluster, namespace, "chain", timeout=150))
        self.threads = ThreadPoolExecutor(8)
        stack.callback(self.threads.shutdown, wait=False)
        self._urls = {
            name: stack.enter_context(cluster.forward(namespace, f"chain-{name}", "http"))
            for name in ("gateway", *STAGES)
        }

    def _fetch(self, service, path):
        try:
            with urllib.request.urlopen(self._urls[service] + path, timeout=20) as reply:
                return reply.read().decode()
        except OSError as error:
            raise AssertionError(f"{service} does not answer: {error}") from None

    def gauge(self, name):
        """One of the gateway's, by stage."""
        families = text_string_to_metric_families(self._fetch("gateway", "/metrics"))
        return {s.labels["stage"]: s.value for f in families if f.name == name for s in f.samples}

    def streams(self):
        """How many each worker holds. Connections to a Service take turns among its ready pods."""
        for stage in STAGES:
            selector = f"kubernetes.io/service-name=chain-{stage}"
            slices = self.cluster.get(self.namespace, "endpointslices", "-l", selector)["items"]
            assert sum(e["conditions"]["ready"] for s in slices for e in s["endpoints"] or []) == 2
        return [json.loads(self._fetch(stage, "/load"))["streams"] for stage in STAGES for _ in range(2)]

    def wait_until_whole_and_idle(self):
        def whole_and_idle():
            assert self.gauge("omnistage_stage_replicas") == dict.fromkeys(STAGES, 2)
            assert self.streams() == [0] * 6
            return True

        self.cluster.wait_for(whole_and_idle, 120)

    def hold(self, stage, at):
        """A request whose client has read `at` words, and whose stage holds back the next."""
        call = Call(self, stage, at)
        self.cluster.wait_for(lambda: call.pods(stage) and len(call.text.split()) == at, what="the gate")
        return call


@pytest.fixture(scope="module")
def rig(cluster, operator, tmp_path_factory):
    with ExitStack() as stack:
        yield Rig(cluster, tmp_path_factory.mktemp("gates"), stack)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("fault", FAULTS)
def test_every_client_gets_the_fault_free_bytes(cluster, rig, fault, stage):
    rig.wait_until_whole_and_idle()
    # Each pair is spread over both replicas, and leaves none with a free slot for the last pair.
    mid_stream = [rig.hold(stage, HALF) for _ in range(2)]
    before_first_chunk = [rig.hold(stage, 0) for _ in range(2)]
    waiting = [Call(rig, stage, HALF) for _ in range(2)]
    calls = [*mid_stream, *before_first_chunk, *waiting]
    cluster.wait_for(lambda: rig.gauge("omnistage_stage_waiting")[stage] == 2, what="two requests to wait")
    [victim] = mid_stream[0].pods(stage)
    struck = [call for call in calls if call.pods(stage) == [victim]]
    assert struck[1] in before_first_chunk
    assert not any(call.pods(stage) for call in waiting)

    FAULTS[fault](cluster, rig.namespace, victim)
    try:
        for call in calls:
            call.open()
        for call in calls:
            call.check_whole()
    finally:
        CURES[fault](cluster, rig.namespace, victim)
    assert [len(call.pods(stage)) for call in struck] == [2, 2]
    rig.wait_until_whole_and_idle()


@pytest.mark.parametrize("fault", ["SIGSTOP", "SIGKILL"])
def test_a_dead_gateways_requests_are_released_at_every_worker(cluster, rig, fault):
    rig.wait_until_whole_and_idle()
    calls = [rig.hold("first", HALF) for _ in range(2)]
    assert rig.streams() == [1] * 6
    [gateway] = cluster.get(rig.namespace, "pods", "-l", "omnistage.io/stage=gateway")["items"]
    FAULTS[fault](cluster, rig.namespace, gateway["metadata"]["name"])
    try:
        cluster.wait_for(lambda: rig.streams() == [0] * 6, what="every stream to be released")
    finally:
        CURES[fault](cluster, rig.namespace, gateway["metadata"]["name"])
    for call in calls:
        call.open()
        # A gateway that wakes may place the request again. A broken answer never passes for a whole one.
        if call.finish_reason.exception(150) is None:
            call.check_whole()


def test_api_keys_rotate_without_a_restart(cluster, operator, namespace):
    def set_keys(*keys):
        data = {"keys": "\n".join(keys)}
        cluster.apply(
            namespace,
            {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "stringData": data},
        )

    def admitted():
        def admits(key):
            try:
                return bool(client.with_options(api_key=key).models.list().data)
            except openai.AuthenticationError:
                return False

        return {key for key in ("old", "new", "wrong") if admits(key)}

    def gateways():
        pods = cluster.get(namespace, "pods", "-l", "omnistage.io/stage=gateway")["items"]
        return [
            (pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["restartCount"]) for pod in pods
        ]

    set_keys("old")
    stage = product.python_stage("only", "Gated", {"stage": "only"}, output="text")
    pipeline = product.pipeline("keyed", stage, gateway={"apiKeysSecretRef": {"name": "keys"}})
    cluster.apply(namespace, product.code(Path(gated_stages.__file__).read_text()), pipeline)
    product.wait_ready(cluster, namespace, "keyed")
    before = gateways()
    with product.openai_client(cluster, namespace, "keyed") as client:
        assert admitted() == {"old"}
        for keys in ({"old", "new"}, {"new"}):
            set_keys(*keys)
            cluster.wait_for(lambda keys=keys: admitted() == keys, 150, what=f"the keys to be {keys}")
    assert gateways() == before
