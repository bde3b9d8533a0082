"""Tiny models, as our stages and as vLLM-Omni's own deployment."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from tests.running import Running, up

ROOT = Path(__file__).parents[3]
LIMITS = {
    "max_num_seqs": 4,
    "max_model_len": 2048,
    "max_num_batched_tokens": 2048,
    "kv_cache_memory_bytes": 32 << 20,
}
GREEDY = {"temperature": 0.0, "repetition_penalty": 1.0}
SAMPLING = {
    "thinker": GREEDY | {"max_tokens": 12},
    "talker": GREEDY | {"max_tokens": 36, "ignore_eos": True},
    "code2wav": GREEDY | {"max_tokens": 2048},
}


def checkpoint(kind: str, folder: Path, script: str = "omni_tiny.py") -> str:
    subprocess.run([sys.executable, ROOT / "scripts" / script, kind, folder], check=True, timeout=300)
    return str(folder)


def initialised(model: str, *flags: str) -> Any:
    command = [sys.executable, "-m", "omnistage", "init", model, "--cpu", *flags]
    return yaml.safe_load(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@contextmanager
def served(document: Any, folder: Path) -> Iterator[Running]:
    (file := folder / "pipeline.yaml").write_text(yaml.safe_dump(document))
    flags = [f"--data-dir={folder / 'data'}"]
    with up(file, timeout=1200, env=os.environ | {"HF_HUB_OFFLINE": "1"}, flags=flags) as running:
        running.client = running.client.with_options(timeout=600)
        yield running


def stages(model: str, chunked: bool) -> list[dict[str, Any]]:
    """Thinker, talker and code2wav."""
    made: list[dict[str, Any]] = []
    for name, params in SAMPLING.items():
        source = {"model": model, "stage": name, "args": LIMITS | {"async_chunk": chunked}}
        inputs = [made[-1]["name"] if made else "request"]
        made.append({"name": name, "inputs": inputs, "params": params, "vllmOmni": source})
    made[0]["output"], made[-1]["output"] = "text", "audio"
    return made


def deploy_file(folder: Path, chunked: bool) -> Path:
    """Written out in full, so that it owes nothing to our way of making one."""
    for_cpu = {"enforce_eager": True, "async_scheduling": False, "gpu_memory_utilization": 0.05}
    entries: list[dict[str, Any]] = [
        LIMITS | for_cpu | {"stage_id": place, "moe_backend": "auto", "default_sampling_params": params}
        for place, params in enumerate(SAMPLING.values())
    ]
    entries[-1]["enable_chunked_prefill"] = False
    for place, entry in enumerate(entries[1:]):
        entry["input_connectors"] = {f"from_stage_{place}": "memory"}
    frames = {"initial_codec_chunk_frames": 4, "codec_chunk_frames": 25, "codec_left_context_frames": 25}
    content = {
        "async_chunk": chunked,
        "enable_prefix_caching": False,
        "distributed_executor_backend": "uni",
        "connectors": {"memory": {"name": "SharedMemoryConnector", "extra": frames}},
        "stages": entries,
    }
    (file := folder / "deploy.yaml").write_text(yaml.safe_dump(content))
    return file


@contextmanager
def in_background(log: Path, *arguments: object) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
