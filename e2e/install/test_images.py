"""The images that `make images` builds, run as pods."""

import shutil
import signal
import urllib.request

import pytest

from e2e import product
from e2e.cluster import CommandError
from e2e.cluster.builds import PYTHON_BASE, VLLM_CPU_BASE, Builder
from e2e.cluster.images import CHECKOUT
from e2e.cluster.launch import local_cluster
from tests.models import speech

pytestmark = pytest.mark.timeout(1500)

# The test cluster has stand-ins for `omnistage/*` only, so these names can only mean the built images.
REGISTRY, TAG = "built", "test"
SMALL = ("operator", "gateway", "worker-python")
MB = 1_000_000

SOURCE = """
import os
import numpy
import omnistage
from omnistage import Audio, Engine, Text

class Where(Engine):
    async def generate(self, request):
        yield Text(f"{os.getuid()} {os.getpid()} {omnistage.__file__}")

class Hum(Engine):
    async def generate(self, request):
        yield Audio(numpy.sin(numpy.arange(16_000, dtype="float32") / 8) / 2, 16_000)
"""


def built(image, tag=TAG):
    return f"docker.io/omnistage/{image}:{tag}"


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    builder = Builder(tmp_path_factory.mktemp("builder"))
    try:
        builder.prepare()
        builder.make_python_base()
        builder.build(*SMALL, tag=TAG)
        yield builder
    finally:
        shutil.rmtree(builder.folder, ignore_errors=True)


def load(cluster, builder, *images):
    for image in images:
        cluster.load_image(f"{REGISTRY}/{image}:{TAG}", builder.unpack(built(image)))


@pytest.fixture(scope="module")
def cluster(builder):
    """One of its own, since its operator runs from an image too."""
    with local_cluster() as cluster:
        load(cluster, builder, *SMALL)
        settings = f"--set=images.registry={REGISTRY},images.tag={TAG}"
        try:
            product.install_chart(cluster, "--create-namespace", settings)
        except CommandError as error:
            error.add_note(cluster.describe())
            raise
        yield cluster


def test_a_pipeline_serves_from_the_images_and_each_stops_cleanly(cluster, namespace):
    where = product.python_stage("where", "Where", output="text")
    hum = product.python_stage("hum", "Hum", inputs=["where"], output="audio")
    pipeline = product.pipeline("built", where, hum, gateway={"grpc": True})
    cluster.apply(namespace, product.code(SOURCE), pipeline)
    product.wait_ready(cluster, namespace, "built", timeout=180)
    with product.openai_client(cluster, namespace, "built") as client:
        user, pid, module = product.ask(client, "built", "Where are you?").split()
        assert (user, module.startswith("/usr/local/")) == ("65532", True)
        assert pid != "1"  # which would lose a SIGTERM that came while it started
        sound = client.audio.speech.create(model="built", input="Hum.", voice="alloy", response_format="flac")
        assert sound.content.startswith(b"fLaC")
        with urllib.request.urlopen(str(client.base_url.join("/")), timeout=30) as playground:
            assert playground.headers.get_content_type() == "text/html"

    def pods():
        return cluster.get("default", "pods", "--all-namespaces")["items"]

    assert {pod["spec"]["containers"][0]["image"] for pod in pods()} == {f"built/{i}:{TAG}" for i in SMALL}
    for pod in pods():
        cluster.signal(pod["metadata"]["namespace"], pod["metadata"]["name"], signal.SIGTERM)

    def ends():
        found = [pod["status"]["containerStatuses"][0]["lastState"].get("terminated") for pod in pods()]
        return all(found) and found

    assert [end["exitCode"] for end in cluster.wait_for(ends, 120)] == [0] * 4


def test_an_image_runs_omnistage_as_its_own_user(cluster):
    for image in SMALL:
        security = {"runAsNonRoot": True, "readOnlyRootFilesystem": True}
        main = {"name": "main", "image": f"built/{image}:{TAG}", "securityContext": security}
        spec = {"containers": [main], "restartPolicy": "Never"}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": image}, "spec": spec}
        cluster.apply("default", pod)
    try:
        for image in SMALL:
            cluster.wait_for(lambda image=image: "omnistage, version" in cluster.logs("default", image), 120)
    finally:
        cluster.kubectl("delete", "pods", "-n", "default", "--all")


@pytest.mark.parametrize(("image", "unpacked_limit"), [("operator", 150 * MB), ("gateway", 350 * MB)])
def test_the_operator_and_the_gateway_are_small_and_have_no_torch(builder, image, unpacked_limit):
    download, unpacked = builder.added_bytes(built(image), PYTHON_BASE)
    assert download < 150 * MB
    assert unpacked < unpacked_limit
    packages = {path.name for path in builder.unpack(built(image)).glob("rootfs/usr/local/lib/*/*/*")}
    assert packages & {"omnistage", "torch", "vllm"} == {"omnistage"}


@pytest.mark.long
def test_a_change_of_our_code_keeps_the_layer_of_dependencies(builder, tmp_path):
    for name in ("images", "locks", "make", "operator", "runtime"):
        shutil.copytree(CHECKOUT / name, tmp_path / name)
    for name in (".dockerignore", "LICENSE", "Makefile", "README.md", "pyproject.toml"):
        shutil.copy(CHECKOUT / name, tmp_path)
    builder.build("operator", tag="before", checkout=tmp_path)
    with (tmp_path / "runtime" / "omnistage" / "engine.py").open("a") as source:
        source.write("# An edit.\n")
    builder.build("operator", tag="after", checkout=tmp_path)
    assert 0 < builder.added_bytes(built("operator", "after"), built("operator", "before"))[0] < 15 * MB


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_the_voice_pipeline_runs_from_its_images(builder, cluster, namespace):
    builder.make_vllm_cpu_base()
    builder.build("worker-piper", "worker-vllm-cpu", tag=TAG)
    load(cluster, builder, "worker-piper", "worker-vllm-cpu")
    product.apply_file(cluster, namespace, CHECKOUT / "examples" / "voice.yaml")
    product.wait_ready(cluster, namespace, "voice", timeout=900)
    with product.openai_client(cluster, namespace, "voice", timeout=300) as client:
        speech.check_spoken_answer(client)
    for image in (*SMALL, "worker-piper", "worker-vllm-cpu"):
        base = VLLM_CPU_BASE if "vllm" in image else PYTHON_BASE
        download, unpacked = builder.added_bytes(built(image), base)
        print(f"{image} adds {download / MB:.0f} MB to download, and {unpacked / MB:.0f} MB unpacked")
