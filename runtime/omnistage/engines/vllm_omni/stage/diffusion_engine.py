"""A stage that vLLM-Omni's diffusion engine runs."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any

import numpy as np
from vllm_omni.distributed.omni_connectors.utils.serialization import OmniSerializer
from vllm_omni.inputs.data import OmniDiffusionSamplingParams

from omnistage.engine import RequestError
from omnistage.engines.vllm_omni.messages import Frame
from omnistage.engines.vllm_omni.stage.stage_engine import Output

_POLL_SECONDS = 0.005


class DiffusionEngine:
    chunked = deterministic = False

    def __init__(self, client: Any, capacity: int, on_cpu: bool, can_sleep: bool) -> None:
        self.client, self.capacity, self.weights = client, capacity, self
        self._on_cpu, self._can_sleep, self._is_asleep = on_cpu, can_sleep, False

    async def set_up(self, first_model: str) -> None:
        """Its client is ready as it is made."""

    def prepare(self, frames: Sequence[Frame]) -> tuple[str, Awaitable[None]]:
        order = OmniSerializer.deserialize(frames[0])
        settings = OmniDiffusionSamplingParams(**order["settings"])
        return order["id"], self.client.add_request_async(order["id"], order["prompt"], settings)

    async def abort(self, requests: list[str]) -> None:
        if requests:
            await self.client.abort_requests_async(requests)

    async def call_ranks(self, method: Any, args: Any, kwargs: Any) -> list[dict[str, Any]]:
        raise RequestError("a diffusion stage's ranks offer no methods", param="method")

    async def outputs(self) -> list[Output]:
        while not (output := self.client.get_diffusion_output_nowait()):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        return [Output(output.request_id, [await asyncio.to_thread(_serialized, output)], output.finished)]

    async def sleep(self, level: Any) -> None:
        if type(level) is not int or level != 1:
            raise RequestError("level is 1 (keep the weights in host memory)", param="level")
        if not (self._can_sleep or self._on_cpu):
            raise RequestError("this stage cannot sleep: it lacks the flag `enable-sleep-mode`")
        if not self._is_asleep:
            await self._on_gpus("sleep", level)
            self._is_asleep = True

    async def wake(self) -> None:
        if self._is_asleep:
            await self._on_gpus("wake_up")
            self._is_asleep = False

    async def _on_gpus(self, method: str, *arguments: Any) -> None:
        if not self._on_cpu:
            result = await self.client.collective_rpc_async(method, args=arguments)
            if isinstance(result, dict) and result.get("error"):
                raise RuntimeError(f"{method} failed: {result.get('reason')}")


def _serialized(output: Any) -> Frame:
    """A video comes as floats from 0 to 1: almost 1 GB for five seconds at 720p."""
    for place, each in enumerate(output.images or ()):
        is_video = isinstance(each, np.ndarray) and each.ndim > 3 and each.dtype.kind == "f"
        if is_video and 0 <= each.min() <= each.max() <= 1:
            output.images[place] = np.rint(each * 255).astype(np.uint8)
    serialized: Frame = OmniSerializer.serialize(output)
    return serialized
