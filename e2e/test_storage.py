"""`gateway.storage`, on a claim that two gateways mount."""

import pytest

from e2e.product import code, openai_client, pipeline, python_stage, wait_ready

FILM = """
import numpy as np

from omnistage import Engine, Video


class Film(Engine):
    def generate(self, request):
        yield Video(np.zeros((4, 16, 16, 3), np.uint8), 4)
"""


@pytest.mark.filterwarnings("ignore:The Sora API")
def test_a_video_outlasts_all_gateways(cluster, operator, namespace, tmp_path):
    tmp_path.chmod(0o777)
    storage, room = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}, {"storage": "1Gi"}
    volume = storage | {"capacity": room, "hostPath": {"path": str(tmp_path)}}
    claim = storage | {"resources": {"requests": room}, "volumeName": namespace}
    gateway = {"replicas": 2, "storage": {"claimName": "data"}}
    cluster.apply(
        namespace,
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": namespace}, "spec": volume},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": claim},
        code(FILM),
        pipeline("p", python_stage("film", "Film", output="video"), gateway=gateway),
    )
    wait_ready(cluster, namespace, "p")
    with openai_client(cluster, namespace, "p") as client:
        job = client.videos.create_and_poll(prompt="night")
        content = client.videos.download_content(job.id).content
    cluster.kubectl("delete", "pods", "-n", namespace, "-l", "omnistage.io/stage=gateway")
    cluster.kubectl("rollout", "status", "-n", namespace, "deployment/p-gateway")
    with openai_client(cluster, namespace, "p") as client:
        assert client.videos.download_content(job.id).content == content
    assert content == (tmp_path / "p" / "videos" / f"{job.id}.mp4").read_bytes()
