"""The variables that make vLLM a good neighbour. Each is a default: a stage's `env` wins."""

import gc
import logging
import math
import os
import socket
import tempfile
from pathlib import Path

SCRATCH_FOLDERS = (
    "CUDA_CACHE_PATH",
    "FLASHINFER_WORKSPACE_BASE",
    "HF_MODULES_CACHE",
    "NUMBA_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "VLLM_CACHE_ROOT",
    "VLLM_CONFIG_ROOT",
)


def prepare_process() -> None:
    """Call before vLLM or torch is imported."""
    _default(
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        # Without `nodes`, an engine lives in one pod. Unset, vLLM looks for the route to a public address.
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME=socket.if_indextoname(1),
        # The worker has threads, which a fork would not survive.
        VLLM_WORKER_MULTIPROC_METHOD="spawn",
        # A spinning OpenMP thread holds the core that the thread it waits for needs, or another stage.
        OMP_WAIT_POLICY="PASSIVE",
        # A package that vLLM's server imports gives the root logger this level, or else ERROR.
        SAGEMAKER_CONTAINER_LOG_LEVEL=logging.getLevelName(logging.getLogger().level),
    )
    if not os.access(os.path.expanduser("~"), os.W_OK):
        scratch = Path(tempfile.gettempdir(), f"omnistage-{os.getuid()}")
        _default(**{name: str(scratch / name.lower()) for name in SCRATCH_FOLDERS})


def prepare_cpu(ranks: int, *, eager: bool) -> None:
    """Call before the engine's configuration is made, when the model runs on the CPU."""
    if eager:
        # vLLM compiles its sampler even so, on first use: that stalls a request and needs a C++ compiler.
        _default(TORCH_COMPILE_DISABLE="1")
    # Left alone, every engine on a machine pins its threads to the same first cores.
    _default(VLLM_CPU_OMP_THREADS_BIND="nobind")
    if os.environ["VLLM_CPU_OMP_THREADS_BIND"] == "nobind":
        # vLLM runs even a single rank in a process of its own, only so as to pin it. That process takes a
        # third of the start-up time, and it and the scheduler poll each other in a busy loop.
        _default(VLLM_ENABLE_V1_MULTIPROCESSING="0", OMP_NUM_THREADS=str(compute_threads(ranks)))


def compute_threads(ranks: int, quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """A rank's share of the cores that this process may use, less one for everything else."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = quota_file.read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        pass  # No cgroup, or "max": no CPU limit.
    return max(1, (cores - 1) // ranks)


def _default(**variables: str) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def freeze_heap() -> None:
    """Call it after the load. A full collection over vLLM's modules would stop every stream for a second."""
    gc.collect()
    gc.freeze()
