"""Real vLLM across pods, each with its own address and /dev/shm. The targets are in make/nodes.mk."""

import socket
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from e2e.cluster.images import CHECKOUT
from e2e.product import openai_client, pods_of, wait_ready
from tests.models.nodes.pipelines import NIXL, check_nixl, check_split, document, split

pytestmark = [pytest.mark.models, pytest.mark.long, pytest.mark.timeout(1800)]


def test_prefill_and_decode_of_two_pods_each_give_the_whole_models_answer(cluster, operator, namespace):
    cluster.apply(namespace, document(*split(nodes=2)))
    wait_ready(cluster, namespace, "chat", timeout=1200)
    followers = cluster.get(namespace, "pods", "-l", "omnistage.io/follower")["items"]
    assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in followers] == [0, 0]
    with openai_client(cluster, namespace, "chat") as client:
        check_split(client)


def test_nixl_finds_the_other_pod_and_keeps_to_the_ports_that_are_opened(cluster, operator, namespace):
    env = [{"name": "PYTHONPATH", "value": str(CHECKOUT / ".cache" / "nixl")}]
    pipeline = document(*split(flags=NIXL, env=env))
    pipeline["spec"]["networkPolicy"] = {"enabled": True}
    cluster.apply(namespace, pipeline)
    wait_ready(cluster, namespace, "chat", timeout=1200)
    (decode,), (prefill,) = (pods_of(cluster, namespace, stage) for stage in ("decode", "prefill"))
    with openai_client(cluster, namespace, "chat") as client:
        check_nixl(client, lambda: cluster.logs(namespace, decode))

    # Nothing here enforces a policy, so it is held against what the pod listens on.
    rules = cluster.get(namespace, "networkpolicy", "chat-prefill")["spec"]["ingress"]
    opened = {
        n for rule in rules for p in rule["ports"] for n in range(p["port"], p.get("endPort", p["port"]) + 1)
    }
    address = cluster.get(namespace, "pod", prefill)["status"]["podIP"]
    listening = ports_on(address)
    assert len(listening) > 1
    assert listening <= opened


def ports_on(address):
    """Those that this test's pod listens on at its own address."""
    packed = socket.inet_aton(address)[::-1].hex().upper()
    ports = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(OSError):
            for row in Path(f"/proc/{process.pid}/net/tcp").read_text().splitlines()[1:]:
                _, local, _, state, *_ = row.split()
                if local.startswith(packed) and state == "0A":
                    ports.add(int(local.partition(":")[2], 16))
    return ports
