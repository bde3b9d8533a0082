"""vLLM-Omni's model runners, laid over vLLM's for the CPU."""

from typing import Any, ClassVar

import torch
from torch.utils._pytree import tree_map_only

# First, since it replaces CUDA's streams and events, which the runners use as they are imported.
from vllm.v1.worker import cpu_worker

# isort: split
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm_omni.worker.gpu_ar_model_runner import GPUARModelRunner
from vllm_omni.worker.gpu_generation_model_runner import GPUGenerationModelRunner
from vllm_omni.worker.mixins import OmniWorkerMixin

from omnistage.engines.vllm_omni.cpu.kv_cache import read_blocks


class AutoregressiveRunner(GPUARModelRunner, CPUModelRunner):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # The CPU runner makes each buffer's two halves one, and vLLM-Omni has added buffers since.
        self._postprocess_tensors()
        extract = self.kv_transfer_manager._extract_kv_cache

        def extract_in_order(request: str, blocks: list[int], length: int, layers: Any, *rest: Any) -> Any:
            """The cache has the shape of a GPU's, and vLLM-Omni would read it in a GPU's order."""
            pairs = [read_blocks(layer, blocks) for layer in layers]
            return extract(request, list(range(len(blocks))), length, pairs, *rest)

        self.kv_transfer_manager._extract_kv_cache = extract_in_order

    def extract_multimodal_outputs(self, computed: Any) -> Any:
        """Some are views of the next step's inputs. On a GPU, their way to the CPU makes the copy."""
        states, outputs = super().extract_multimodal_outputs(computed)
        return states, tree_map_only(torch.Tensor, torch.clone, outputs)


class GenerationRunner(GPUGenerationModelRunner, CPUModelRunner):  # type: ignore[misc]
    pass


class _Worker(OmniWorkerMixin, cpu_worker.CPUWorker):  # type: ignore[misc]
    model_runner_cls: ClassVar[type]

    def init_device(self) -> None:
        self.use_v2_model_runner = False
        self.compilation_config.max_cudagraph_capture_size = 0  # the talker compares it with a number
        # Not replaced afterwards: a runner opens connectors as it is made.
        cpu_worker.CPUModelRunner = self.model_runner_cls
        super().init_device()


class AutoregressiveWorker(_Worker):
    model_runner_cls = AutoregressiveRunner

    def compile_or_warm_up_model(self) -> Any:
        # Its talker learns its voice in the trial run that a GPU gets.
        if type(model := self.get_model()).__name__ == "Qwen2_5OmniForConditionalGeneration":
            model.voice_type = "Chelsie"
        return super().compile_or_warm_up_model()


class GenerationWorker(_Worker):
    model_runner_cls = GenerationRunner
