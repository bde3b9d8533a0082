"""A platform for vLLM-Omni, which has none for the CPU."""

from typing import Any

import psutil
import torch
from vllm.platforms.cpu import CpuPlatform
from vllm_omni.platforms.interface import OmniPlatform, OmniPlatformEnum

_WORKERS = "omnistage.engines.vllm_omni.cpu.workers"
_DIFFUSION = "omnistage.engines.vllm_omni.cpu.diffusion"


class CpuOmniPlatform(OmniPlatform, CpuPlatform):  # type: ignore[misc]
    _omni_enum = OmniPlatformEnum.OOT

    @classmethod
    def get_omni_ar_worker_cls(cls) -> str:
        return f"{_WORKERS}.AutoregressiveWorker"

    @classmethod
    def get_omni_generation_worker_cls(cls) -> str:
        return f"{_WORKERS}.GenerationWorker"

    @classmethod
    def get_diffusion_attn_backend_cls(cls, *_: Any, **__: Any) -> str:
        return "vllm_omni.diffusion.attention.backends.sdpa.SDPABackend"

    @classmethod
    def get_diffusion_worker_cls(cls) -> str:
        return f"{_DIFFUSION}.Worker"

    @classmethod
    def get_default_stage_config_path(cls) -> str:
        return "vllm_omni/deploy"

    @classmethod
    def supports_torch_inductor(cls) -> bool:
        return False

    @classmethod
    def supports_talker_mtp_graph_capture(cls) -> bool:
        return False

    @classmethod
    def get_torch_device(cls, local_rank: int | None = None) -> torch.device:
        return torch.device("cpu")

    @classmethod
    def get_device_count(cls) -> int:
        return 1

    @classmethod
    def get_device_version(cls) -> None:
        return None

    @classmethod
    def synchronize(cls) -> None:
        """Work on the CPU is done when its call returns."""

    @classmethod
    def get_device_memory(cls, device: torch.device | None = None) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total

    @classmethod
    def get_free_memory(cls, device: torch.device | None = None) -> int:
        return cls.get_device_memory()[0]

    # Diffusion stages ask for these, which vLLM would look up in `torch.cpu`.

    @classmethod
    def is_initialized(cls) -> bool:
        return False

    @classmethod
    def empty_cache(cls) -> None:
        """The CPU's allocator keeps none."""

    @classmethod
    def reset_peak_memory_stats(cls) -> None:
        """It keeps no statistics either."""

    @classmethod
    def max_memory_reserved(cls) -> int:
        return 0

    @classmethod
    def max_memory_allocated(cls) -> int:
        return 0
