"""`make test-ray`. vLLM's CPU build refuses Ray, so here it is told that each node has a GPU."""

import os

import pytest

from omnistage.client import Control
from tests.models.nodes.pipelines import check_split, split, written
from tests.running import up

pytestmark = [pytest.mark.models, pytest.mark.long, pytest.mark.timeout(1800)]

PLUGIN = """
from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    ray_device_key = "GPU"
"""


def test_prefill_and_decode_each_on_a_ray_cluster_of_two_nodes(tmp_path):
    (tmp_path / "pretend_gpu.py").write_text(PLUGIN)
    (tmp_path / "pretend_plugin.py").write_text('def find():\n    return "pretend_gpu.Platform"\n')
    (info := tmp_path / "pretend-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: pretend\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vllm.platform_plugins]\npretend = pretend_plugin:find\n")
    env = os.environ | {
        "PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}",
        "RAY_OVERRIDE_RESOURCES": '{"GPU": 1, "CPU": 0}',
    }
    stages = split(nodes=2, flags={"distributed-executor-backend": "ray"})
    with up(written(tmp_path, *stages), timeout=1200, env=env) as running:
        check_split(running.client)
        for replica in Control(running.url).collective_rpc("weights_checksum"):
            assert [each["rank"] for each in replica.result] == [0, 1]
            assert len({each["result"] for each in replica.result}) == 2
