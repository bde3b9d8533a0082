"""The parts of vLLM-Omni's diffusion engine that take an accelerator for granted, for the CPU."""

from typing import Any

import torch
from vllm import _custom_ops
from vllm_omni.diffusion.attention.backends.sdpa import SDPAImpl
from vllm_omni.diffusion.diffusion_engine import DiffusionEngine
from vllm_omni.diffusion.worker import diffusion_worker as upstream


class _Autocast(torch.autocast):  # type: ignore[misc]
    """Pipelines turn it off on the CPU, though their models mix float32 with bfloat16."""

    def __init__(self, device_type: str, dtype: Any = None, enabled: bool = True, **options: Any) -> None:
        super().__init__(device_type, dtype, enabled or dtype == torch.bfloat16, **options)


class Worker(upstream.DiffusionWorker):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        DiffusionEngine.run_startup_warmup = lambda _: None  # a whole picture, which takes minutes here
        SDPAImpl.forward = SDPAImpl.forward_cuda  # which is plain torch
        torch.autocast = _Autocast
        _custom_ops._supports_onednn = False  # its kernels know nothing of autocast
        if "OmniVoice" in str(options["od_config"].model_class_name):
            from vllm_omni.model_executor.models.omnivoice import omnivoice_generator

            omnivoice_generator._TRITON_AVAILABLE = False  # it asks only whether the package is there
        super().__init__(*arguments, **options)
