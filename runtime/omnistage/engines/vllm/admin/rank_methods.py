"""What vLLM adds to the worker class of each rank. Only a rank's process imports this."""

import hashlib
import json
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import psutil
import torch

from omnistage.engines.model_cache import share_safely
from omnistage.engines.vllm.admin.checkpoints import download_checkpoint
from omnistage.engines.vllm.admin.ranks import EXTENSION, WORKER
from omnistage.engines.vllm.faults import one_line
from omnistage.engines.vllm.pil_processors import allow_pil_processors

WATCH_SECONDS = 0.2

_Own: Any = resolve_name(os.environ[EXTENSION]) if os.environ.get(EXTENSION) else object


class RankMethods(_Own):  # type: ignore[misc]
    def answer_call(self, call: str) -> str:
        """Never raises: vLLM would stop reading at that rank, and take the others' answers for later ones."""
        method, args, kwargs = json.loads(call)
        try:
            result = getattr(self, method)(*args, **kwargs)
            return json.dumps({"rank": self.rank, "result": result}, allow_nan=False)
        except Exception as error:
            return json.dumps({"rank": self.rank, "error": f"{type(error).__name__}: {one_line(error)}"})

    def allocate_intermediate_tensors(self) -> None:
        """For the layers before this rank's. vLLM does it in a trial run, which an eager CPU rank skips."""
        runner = self.model_runner
        if runner.intermediate_tensors is None:
            runner.intermediate_tensors = self.get_model().make_empty_intermediate_tensors(
                batch_size=runner.max_num_tokens, dtype=self.model_config.dtype, device=self.device
            )

    def find_checkpoint(self, name: str, folder: str, revision: str | None) -> None:
        """A follower may have another disk than its leader, which found `name` in `folder`."""
        if revision:
            download_checkpoint(name, revision, self.model_config.hf_token, self.load_config.download_dir)
        if not any(Path(folder).glob("*.safetensors")):
            raise FileNotFoundError(f"{folder} holds no .safetensors file")

    def load_checkpoint(self, path: str | None) -> None:
        from vllm.model_executor.layers.vocab_parallel_embedding import (
            ParallelLMHead,
            UnquantizedEmbeddingMethod,
        )

        # On the CPU, vLLM packs the experts' weights for their kernel only where it has no kernel yet.
        for layer in self.get_model().modules() if self.device.type == "cpu" else ():
            if getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
                layer.quant_method.moe_kernel = None
        self.reload_weights(weights_path=path)
        # On the CPU the output layer computes with a packed copy. Tied to the embeddings, it has no tensor
        # of its own in a checkpoint, and vLLM would leave that copy at the old weights.
        for layer in self.get_model().modules():
            if isinstance(layer, ParallelLMHead) and type(layer.quant_method) is UnquantizedEmbeddingMethod:
                layer.quant_method.process_weights_after_loading(layer)

    def describe_rank(self) -> dict[str, Any]:
        weights = sum(parameter.nbytes for parameter in self.get_model().parameters())
        return {"pid": os.getpid(), "device": str(self.device), "weight_bytes": weights}

    def weights_checksum(self) -> str:
        """SHA-256 of this rank's parameters, as they are in memory."""
        digest = hashlib.sha256()
        for _, parameter in sorted(self.get_model().named_parameters(), key=lambda pair: pair[0]):
            digest.update(parameter.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
        return digest.hexdigest()


def _end_with(pid: int) -> None:
    """A worker that is killed cannot stop its engine. vLLM's other processes end when a rank does."""
    with suppress(psutil.NoSuchProcess):
        worker = psutil.Process(pid)
        while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
            time.sleep(WATCH_SECONDS)
    os._exit(1)


_pid, _, _host = os.environ[WORKER].partition("@")
if _host == socket.gethostname():
    threading.Thread(target=_end_with, args=[int(_pid)], name="worker-watch", daemon=True).start()
share_safely()
allow_pil_processors()
