"""One node's part in an engine's executor. vLLM-Omni's stages have the same."""

import logging
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from omnistage.engines.context import Node
from omnistage.engines.vllm.faults import SetupError, one_line
from omnistage.transport.addresses import join_address

logger = logging.getLogger(__name__)
_RAY_START_SECONDS = 300
_RAY_STOP_SECONDS = 3


def prepare_node(node: Node) -> None:
    """Call before `prepare_process`, which keeps all to the loopback. A stage's `env` wins."""
    import psutil

    os.environ.setdefault("VLLM_HOST_IP", node.address)
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_AUTH_TOKEN", node.token)
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == node.address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


class NodeExecutor:
    def __init__(self, node: Node) -> None:
        self.node = node
        self._ray: subprocess.Popen[bytes] | None = None
        self._failure = ""

    def arguments(self, backend: Any) -> dict[str, Any]:
        """Those of vLLM's engine arguments that say where this node stands."""
        if backend == "ray":
            _check_ray()
            return {}
        node = self.node
        return {
            "distributed_executor_backend": "mp",
            "nnodes": node.count,
            "node_rank": node.rank,
            "master_addr": node.leader,
            "master_port": node.ports.rendezvous,
            "data_parallel_rpc_port": node.ports.data_parallel,
        }

    def start(self, config: Any) -> None:
        """Call once the environment is as the ranks need it. A leader's engine then starts its own."""
        if config.parallel_config.distributed_executor_backend == "ray":
            self._start_ray()
        elif self.node.rank:
            arguments = [lambda: _run_ranks(config)]
            threading.Thread(target=self._watch, args=arguments, name="ranks", daemon=True).start()

    def check_health(self) -> None:
        if self._ray and self._ray.poll() is not None:
            raise RuntimeError(f"Ray has exited on node {self.node.rank}; its log says why")
        if self._failure:
            raise RuntimeError(f"vLLM's ranks on node {self.node.rank} have ended: {self._failure}")

    def close(self) -> None:
        for process in multiprocessing.active_children():
            process.kill()
        if self._ray:
            self._ray.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._ray.wait(_RAY_STOP_SECONDS)
            self._ray.kill()

    def _watch(self, run: Callable[[], None]) -> None:
        try:
            run()
        except BaseException as error:
            logger.exception("the ranks could not start")
            self._failure = one_line(error)
        else:
            self._failure = "its log says why"

    def _start_ray(self) -> None:
        """A Ray cluster of this replica's nodes alone. vLLM waits until it has all their GPUs."""
        node = self.node
        head = os.environ["RAY_ADDRESS"] = join_address(node.leader, node.ports.rendezvous)
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        # Any free port, since under `omnistage up` the nodes share a machine.
        ports = ("--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0")
        # vLLM keeps nothing in the object store, which would take a third of the node's memory.
        options = ["--block", f"--node-ip-address={node.address}", f"--object-store-memory={1 << 28}", *ports]
        if node.rank:
            self._wait_for_head()
            options.append(f"--address={head}")
        else:
            options += ["--head", f"--port={node.ports.rendezvous}", "--include-dashboard=false"]
        self._ray = subprocess.Popen([sys.executable, "-m", "ray.scripts.scripts", "start", *options])
        self._wait_for_head()

    def _wait_for_head(self) -> None:
        address = self.node.leader, self.node.ports.rendezvous
        for _ in range(_RAY_START_SECONDS):
            self.check_health()
            with suppress(OSError), socket.create_connection(address, timeout=1):
                return
            threading.Event().wait(1)
        raise SetupError(f"Ray's head did not start on the leader in {_RAY_START_SECONDS} s")


def _check_ray() -> None:
    from vllm.platforms import current_platform

    advice = "remove `distributed-executor-backend: ray`"
    if not current_platform.ray_device_key:
        raise SetupError(f"vLLM cannot use Ray on the {current_platform.device_name.upper()}: {advice}")
    if not find_spec("ray"):
        raise SetupError(f"Ray is not installed: give the stage an `image` that has it, or {advice}")


def _run_ranks(config: Any) -> None:
    """Returns when one has ended."""
    from vllm.v1.engine.utils import CoreEngineProcManager
    from vllm.v1.executor import Executor
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    parallel = config.parallel_config
    if parallel.node_rank_within_dp:
        ranks = MultiprocExecutor(config, monitor_workers=False)
        ranks.start_worker_monitor(inline=True)
        return
    # With data parallelism a node has whole engines, which take their requests from the leader.
    leader = join_address(parallel.data_parallel_master_ip, parallel.data_parallel_rpc_port)
    engines = CoreEngineProcManager(
        vllm_config=config,
        executor_class=Executor.get_class(config),
        handshake_address=f"tcp://{leader}",
        start_index=parallel.data_parallel_rank,
        local_start_index=0,
        local_engine_count=parallel.data_parallel_size_local,
        local_client=False,
        log_stats=False,
    )
    engines.monitor_engine_liveness()
