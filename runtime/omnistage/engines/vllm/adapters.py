"""A stage's LoRA adapters. All are fetched and loaded at start, so that a bad one stops the stage there."""

import json
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import httpx
from huggingface_hub import snapshot_download
from vllm.config.lora import MaxLoRARanks
from vllm.engine.protocol import EngineClient
from vllm.lora.request import LoRARequest

from omnistage.engine import RequestError
from omnistage.engines.vllm.faults import ModelError, SetupError, one_line
from omnistage.spec.faults import suggest

_MOST_IN_A_BATCH = 8


class Adapters:
    def __init__(self, named: Mapping[str, str], flags: Namespace) -> None:
        folders = {name: _fetch(name, place, flags) for name, place in sorted(named.items())}
        self._ranks = [_rank(name, folder) for name, folder in folders.items()]
        self._requests = {
            name: LoRARequest(name, number, str(folder))
            for number, (name, folder) in enumerate(folders.items(), 1)
        }

    def set_flags(self, flags: Namespace, given: Mapping[str, Any]) -> None:
        """vLLM's defaults would refuse a rank over 16, and serve one adapter at a time."""
        if not self._requests:
            return
        flags.enable_lora = True
        if "max-lora-rank" not in given:
            ranks = get_args(MaxLoRARanks)
            flags.max_lora_rank = next((rank for rank in ranks if rank >= max(8, *self._ranks)), ranks[-1])
        if "max-loras" not in given:
            flags.max_loras = min(len(self._requests), _MOST_IN_A_BATCH)
        if "max-cpu-loras" not in given:
            flags.max_cpu_loras = max(len(self._requests), flags.max_loras)

    async def load(self, client: EngineClient) -> None:
        """Also after the model's weights were dropped or replaced, which takes the adapters' with them."""
        for name, request in self._requests.items():
            try:
                await client.remove_lora(request.lora_int_id)
                await client.add_lora(request)
            except Exception as error:
                raise SetupError(f"vllm.adapters: {name!r} cannot be loaded: {one_line(error)}") from error

    def named(self, name: Any) -> LoRARequest | None:
        if name is not None and not (isinstance(name, str) and name in self._requests):
            hint = suggest(str(name)[:70], self._requests) if self._requests else "it has none"
            raise RequestError(f"this stage has no adapter {name!r:.70}; {hint}", param="adapter")
        return None if name is None else self._requests[name]


def _fetch(name: str, place: str, flags: Namespace) -> Path:
    if Path(place).is_dir():
        return Path(place).resolve()
    try:
        options = {"token": flags.hf_token, "cache_dir": flags.download_dir}
        return Path(snapshot_download(place, allow_patterns=["adapter_*"], **options))
    except (httpx.HTTPError, OSError, ValueError) as error:
        why = f"{place!r} is no folder here, and Hugging Face does not give it ({type(error).__name__})"
        raise ModelError(f"cannot load the adapter {name!r}: {why}") from None


def _rank(name: str, folder: Path) -> int:
    try:
        return int(json.loads((folder / "adapter_config.json").read_bytes())["r"])
    except (OSError, ValueError, LookupError, TypeError):
        raise ModelError(
            f"the adapter {name!r} has no adapter_config.json with a rank, in {folder}"
        ) from None
