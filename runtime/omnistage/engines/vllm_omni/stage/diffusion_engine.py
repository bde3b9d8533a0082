"""A stage that vLLM-Omni's diffusion engine runs."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from vllm_omni.distributed.omni_connectors.utils.serialization import OmniSerializer
from vllm_omni.entrypoints.omni_base import omni_snapshot_download
from vllm_omni.inputs.data import OmniDiffusionSamplingParams

from omnistage.engine import RequestError
from omnistage.engines.vllm.faults import one_line
from omnistage.engines.vllm_omni.config.deploy import Deployment
from omnistage.engines.vllm_omni.config.topology import topology_of
from omnistage.engines.vllm_omni.messages import Frame
from omnistage.engines.vllm_omni.stage.stage_engine import Output

_POLL_SECONDS = 0.005


class DiffusionEngine:
    chunked = deterministic = False

    def __init__(
        self, deployment: Deployment, start: Callable[[Deployment], Any], capacity: int, can_sleep: bool
    ) -> None:
        """`start` gives the client of a new engine."""
        self.client, self.capacity, self.weights = start(deployment), capacity, self
        self._deployment, self._start, self._can_sleep = deployment, start, can_sleep
        self._pending: Deployment | None = None
        self._is_asleep = self._is_restarting = False
        self._starter = ThreadPoolExecutor(1, "omni-load")  # the engine's processes end with this thread

    async def set_up(self) -> None:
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
        while self._is_restarting or not (output := self.client.get_diffusion_output_nowait()):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        return [Output(output.request_id, [await asyncio.to_thread(_serialized, output)], output.finished)]

    async def sleep(self, level: Any) -> None:
        if type(level) is not int or level != 1:
            raise RequestError("level is 1 (keep the weights in host memory)", param="level")
        if not (self._can_sleep or self._deployment.on_cpu):
            raise RequestError("this stage cannot sleep: it lacks the flag `enable-sleep-mode`")
        if not self._is_asleep:
            await self._on_gpus("sleep", level)
            self._is_asleep = True

    async def wake(self) -> None:
        if self._is_asleep:
            await self._on_gpus("wake_up")
            self._is_asleep = False
        if pending := self._pending:
            await self._restart(pending)
            self._pending = None

    async def update(self, path: Any) -> None:
        """The engine starts anew on them, since a pipeline's parts each load their files in their own way."""
        if not isinstance(path, str) or not path:
            raise RequestError("path is a checkpoint's folder or a Hugging Face name", param="path")
        new = await asyncio.to_thread(self._fetched, path)
        if self._is_asleep:
            self._pending = new
        else:
            await self._restart(new)
            self._pending = None

    def _fetched(self, path: str) -> Deployment:
        old = self._deployment
        try:
            omni_snapshot_download(path)
            parts = topology_of(path, None, bool(old.trust_remote_code)).parts
        except Exception as error:
            raise RequestError(f"cannot read {path!r}: {one_line(error)}", param="path") from None
        if parts != topology_of(old.model, None, bool(old.trust_remote_code)).parts:
            raise RequestError(f"{path!r} is another kind of model than {old.model!r}", param="path")
        return replace(old, model=path)

    async def _restart(self, new: Deployment) -> None:
        def swap() -> None:
            self.client.shutdown()
            try:
                self.client, self._deployment = self._start(new), new
                return
            except Exception as error:  # whose frames hold what it has loaded, until this block is left
                message = f"cannot load {new.model!r}, and the old weights are back: {one_line(error)}"
            self.client = self._start(self._deployment)
            raise RequestError(message, param="path")

        self._is_restarting = True
        try:
            await asyncio.wrap_future(self._starter.submit(swap))
        finally:
            self._is_restarting = False

    async def _on_gpus(self, method: str, *arguments: Any) -> None:
        if not self._deployment.on_cpu:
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
