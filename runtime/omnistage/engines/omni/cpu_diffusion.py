"""The parts of vLLM-Omni's diffusion engine that take an accelerator for granted, for the CPU."""

from typing import Any

from vllm_omni.diffusion.attention.backends.sdpa import SDPABackend, SDPAImpl
from vllm_omni.diffusion.worker import diffusion_worker as upstream


class _Attention(SDPAImpl):  # type: ignore[misc]
    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self.forward_cuda(*arguments, **options)  # which is plain torch


class AttentionBackend(SDPABackend):  # type: ignore[misc]
    @staticmethod
    def get_impl_cls() -> type:
        return _Attention


class Worker(upstream.DiffusionWorker):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        upstream.WorkerProc._async_output_loop = _send_outputs
        super().__init__(*arguments, **options)


def _send_outputs(process: Any) -> None:
    """vLLM-Omni's own loop first copies each from the device, on a stream that the CPU lacks."""
    for output, name, _ in iter(process._async_output_queue.get, None):
        upstream.pack_diffusion_output_shm(output)
        ready = upstream.AsyncOutputKind.OUTPUT_READY
        process._enqueue_result(
            upstream.AsyncDiffusionOutput(kind=ready, async_output_id=name, output=output)
        )
        with process._async_output_done:
            process._async_output_pending -= 1
            process._async_output_done.notify_all()
