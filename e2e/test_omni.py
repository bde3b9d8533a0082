"""A tiny Qwen3-Omni as three Deployments and a conductor, against vLLM-Omni's own run on one host."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

from e2e.cluster.client import CommandError
from e2e.product import code, openai_client, pipeline, python_stage, wait_ready
from tests.engines.vllm_omni import checks, tiny, upstream
from tests.engines.vllm_omni.cases import CASES, FINGERPRINT, ask, messages_of, open_stream, read, sound_in

pytestmark = [pytest.mark.models, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.checkpoint("qwen3-omni", tmp_path_factory.mktemp("model"))


@pytest.mark.long
def test_chunked_answers_are_upstreams_also_as_replicas_die(cluster, operator, namespace, model, tmp_path):
    with (
        upstream.started(model, tmp_path, True, CASES) as its_answers,
        serving(cluster, namespace, model, chunked=True, replicas=2) as (client, pods),
    ):
        expected = its_answers()
        checks.answers_equal(client, expected)
        checks.text_alone_spares_the_talker(client, expected, lambda: pods.had("talker"))
        checks.requests_are_judged(client, expected)
        checks.video_is_seen(client)
        _both_talkers_work(client, pods, expected)
        _deaths_fail_only_their_requests(client, pods, expected)
        _a_whole_answer_outlives_its_talker(client, pods)


@pytest.mark.parametrize("chunked", [True, pytest.param(False, marks=pytest.mark.long)])
def test_answers_are_upstreams(cluster, operator, namespace, model, tmp_path, chunked):
    with (
        upstream.started(model, tmp_path, chunked, CASES) as its_answers,
        serving(cluster, namespace, model, chunked, replicas=1) as (client, pods),
    ):
        checks.answers_equal(client, its_answers())
        pods.wait_until_empty()
        if chunked:
            _speech_outlives_its_talker(client, pods)


def _speech_outlives_its_talker(client, pods):
    long = {"stage_params": {"talker": {"max_tokens": 150}}}
    (talker,) = pods.names("talker")

    def events():
        stream = open_stream(client, CASES["text"], **long)
        for event in stream:
            yield event
            if sound_in(event):
                break
        pods.cluster.signal(pods.namespace, talker, signal.SIGKILL)
        yield from stream

    assert ask(client, CASES["text"], **long) == read(events())[0]
    assert sum(pods.had("talker").values()) == 1  # the new process has served it


def _both_talkers_work(client, pods, expected):
    names = ["text", "voice", "image", "audio"]
    alone = [read(open_stream(client, CASES[name])) for name in names]
    assert [answer for answer, _ in alone] == [expected[name] for name in names]

    def each_gets_its_own():
        """A batch changes the last bits of bfloat16, and now and then a token with them."""
        before = pods.had("talker")
        with ThreadPoolExecutor(4) as threads:
            together = list(threads.map(lambda name: read(open_stream(client, CASES[name]))[1], names))
        for samples, (_, own) in zip(together, alone, strict=True):
            assert len(samples) == len(own)
            assert abs(samples - own)[:8000].mean() < abs(own[:8000]).mean() / 10
        return all(count > before[pod] for pod, count in pods.had("talker").items())

    pods.cluster.wait_for(each_gets_its_own, 300)


def _deaths_fail_only_their_requests(client, pods, expected):
    victims = {}
    for stage in ("conductor", "talker"):  # a lone conductor then spreads its work over both talkers
        pods.wait_until_empty()
        doomed = _speaking(client, frames=1900 if stage == "conductor" else 400)
        (victim,) = pods.busy(stage)
        spared = _speaking(client, frames=200)
        pods.cluster.signal(pods.namespace, victim, signal.SIGKILL)
        if stage == "talker":
            assert read(doomed)[0].samples > 380 * 1920
        else:
            with pytest.raises(openai.APIError, match="stage 'conductor': its replica was lost"):
                list(doomed)
        assert read(spared)[0].samples > 0
        victims[stage] = victim
    for victim in victims.values():
        pods.cluster.wait_for(lambda: pods.load(victim)["state"] == "ready", 600)  # noqa: B023
    pods.wait_until_empty()

    def replacements_answer():
        # In turn, so that both conductors give a first picture to an engine that has seen the other's.
        for name in ("other image", "image"):
            assert ask(client, CASES[name]) == expected[name]
        return all(pods.had(stage)[victim] for stage, victim in victims.items())

    assert any(replacements_answer() for _ in range(30))
    pods.wait_until_empty()


def _a_whole_answer_outlives_its_talker(client, pods):
    def whole():
        reply = client.chat.completions.create(
            model="tiny",
            messages=messages_of(CASES["text"]),
            modalities=["text", "audio"],
            audio={"format": "pcm16"},
            extra_body={"stage_params": {"talker": {"max_tokens": 300}}},
        )
        return reply.choices[0].message.audio.data

    fault_free = whole()
    pods.wait_until_empty()
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(whole)
        (code2wav,) = pods.names("code2wav")
        pods.cluster.wait_for(lambda: pods.load(code2wav)["heldBytes"], what="the first audio")
        (victim,) = pods.busy("talker")
        pods.cluster.signal(pods.namespace, victim, signal.SIGKILL)
        assert answer.result() == fault_free


def _speaking(client, frames):
    stream = open_stream(client, CASES["text"], stage_params={"talker": {"max_tokens": frames}})
    while not sound_in(next(stream)):
        pass
    return stream


class Pods:
    def __init__(self, cluster, namespace):
        self.cluster, self.namespace = cluster, namespace

    def names(self, stage):
        found = self.cluster.get(self.namespace, "pods", "-l", f"omnistage.io/stage={stage}")
        return [pod["metadata"]["name"] for pod in found["items"]]

    def page(self, pod, path):
        proxy = f"/api/v1/namespaces/{self.namespace}/pods/{pod}:8000/proxy"
        return self.cluster.kubectl("get", "--raw", f"{proxy}/{path}").stdout

    def load(self, pod):
        return json.loads(self.page(pod, "load"))

    def busy(self, stage):
        return [pod for pod in self.names(stage) if self.load(pod)["busy"]]

    def had(self, stage):
        """For each pod, the requests that it has had since it started."""
        self.wait_until_empty([stage])
        return {pod: checks.requests_in(self.page(pod, "metrics")) for pod in self.names(stage)}

    def wait_until_empty(self, stages=("conductor", *tiny.SAMPLING)):
        def empty():
            for stage in stages:
                for pod in self.names(stage):
                    if (load := self._load_if_up(pod)) is not None:
                        assert (load["streams"], load["busy"], load["heldBytes"]) == (0, 0, 0), load
            return True

        self.cluster.wait_for(empty, 120, what="every stage to free what it held")

    def _load_if_up(self, pod):
        try:
            return self.load(pod)
        except CommandError:
            return None


@contextmanager
def serving(cluster, namespace, model, chunked, replicas):
    storage = {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
    room = {"storage": "1Gi"}
    volume = storage | {"capacity": room, "hostPath": {"path": model}}
    claim = storage | {"resources": {"requests": room}, "volumeName": namespace}
    thinker, talker, code2wav = tiny.stages("/model", chunked)
    del code2wav["output"]
    if not chunked:  # as `omnistage init` places it
        code2wav["colocateWith"] = "talker"
    mount = {"name": "worker", "volumeMounts": [{"name": "model", "mountPath": "/model"}]}
    volumes = [{"name": "model", "persistentVolumeClaim": {"claimName": "model"}}]
    conductor = {"name": "conductor", "vllmOmni": {"model": "/model", "stage": "conductor"}}
    cluster.apply(
        namespace,
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": namespace}, "spec": volume},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "model"}, "spec": claim},
        code(FINGERPRINT),
        pipeline(
            "tiny",
            python_stage("guard", "Guard", accepts=["text"]),
            thinker | {"inputs": ["guard"]},
            talker | {"replicas": replicas},
            code2wav,
            python_stage(
                "fingerprint", "Fingerprint", inputs=["code2wav"], accepts=["audio"], output="audio"
            ),
            conductor | {"replicas": replicas},
            gateway={"queueTimeoutSeconds": 300},  # for a killed replica to start again
            stageDefaults={"podTemplate": {"spec": {"containers": [mount], "volumes": volumes}}},
        ),
    )
    wait_ready(cluster, namespace, "tiny", timeout=1200)
    with openai_client(cluster, namespace, "tiny", timeout=300) as client:
        yield client, Pods(cluster, namespace)
