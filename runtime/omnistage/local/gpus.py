"""Shares this machine's GPUs among the replicas that ask for some."""

import os
import shutil
import subprocess
from collections.abc import Sequence

from omnistage.spec.stage import Stage

VISIBLE = "CUDA_VISIBLE_DEVICES"


def find_gpus() -> list[str]:
    if (chosen := os.environ.get(VISIBLE)) is not None:
        return [device for device in chosen.replace(" ", "").split(",") if device and device != "-1"]
    if not (tool := shutil.which("nvidia-smi")):
        return []
    command = [tool, "--query-gpu=index", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.split()
    except subprocess.SubprocessError:
        return []


def share_gpus(
    stages: Sequence[Stage], gpus: Sequence[str]
) -> tuple[dict[tuple[str, int], list[str]], list[str]]:
    """The devices of each replica, and what the user should know. Raises ValueError if a stage cannot fit."""
    asking = [stage for stage in stages if stage.gpu and stage.replicas]
    if asking and not gpus:
        return {}, [
            f"No GPU was found, so these run on the CPU: {', '.join(stage.name for stage in asking)}."
        ]
    shares: dict[tuple[str, int], list[str]] = {}
    given = 0
    for stage in asking:
        if stage.colocate_with:
            continue
        if (count := stage.replica_gpus) > len(gpus):
            raise ValueError(f"stage {stage.name!r} needs {count} GPUs, and there are {len(gpus)}")
        for replica in range(stage.replicas):
            shares[stage.name, replica] = [gpus[(given + i) % len(gpus)] for i in range(count)]
            given += count
    for stage in asking:
        for replica in range(stage.replicas if stage.colocate_with else 0):
            shares[stage.name, replica] = shares[str(stage.colocate_with), replica]
    if given <= len(gpus):
        return shares, []
    return shares, [
        f"The replicas ask for {given} GPUs and there are {len(gpus)}, so some share one. "
        "Set `gpu-memory-utilization` in their args so that they fit."
    ]
