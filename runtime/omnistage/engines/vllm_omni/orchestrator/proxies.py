"""What vLLM-Omni's orchestrator takes for its stages. Their methods run on the orchestrator's own loop."""

import asyncio
from collections.abc import Callable
from typing import Any

from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm_omni.diffusion.stage_diffusion_client import StageDiffusionClient
from vllm_omni.distributed.omni_connectors.utils.serialization import OmniSerializer
from vllm_omni.engine import OmniEngineCoreOutputs
from vllm_omni.engine.stage_engine_core_client import StageEngineCoreClientBase
from vllm_omni.engine.stage_pool import StagePool
from vllm_omni.errors import OmniClientError

from omnistage.chunks import Tensors
from omnistage.engine import RequestError
from omnistage.engines.vllm_omni import messages
from omnistage.engines.vllm_omni.request_ids import omni_request_id_in

Post = Callable[[int, str, Tensors], object]
"""Takes a stage id, a request's id and an order for that stage. Any thread may call it."""


class Proxy:
    stage_id: int
    default_sampling_params: Any

    def __init__(self, plan: Any, post: Post, loop: asyncio.AbstractEventLoop) -> None:
        vars(self).update(vars(plan.metadata))
        self._post, self._loop = post, loop
        self._outputs: asyncio.Queue[Any] = asyncio.Queue()

    def deliver(self, frames: list[bytearray]) -> list[int]:
        """Called on the worker's loop. Returns the tokens that the stage has sampled."""
        batch = self._read(frames)
        tokens = [token for output in batch.outputs or () for token in getattr(output, "new_token_ids", ())]
        self._loop.call_soon_threadsafe(self._outputs.put_nowait, batch)
        return tokens

    async def abort_requests_async(self, requests: list[str]) -> None:
        for request in requests:
            self._post(
                self.stage_id, omni_request_id_in(request), messages.order("abort", [request.encode()])
            )

    def check_health(self) -> None:
        """Replicas come and go behind it."""

    def shutdown(self) -> None:
        """The stages outlive a conductor."""

    def _read(self, frames: list[bytearray]) -> Any:
        raise NotImplementedError


class TokenProxy(Proxy):
    _call_custom_process_input = StageEngineCoreClientBase._call_custom_process_input

    def __init__(self, plan: Any, post: Post, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(plan, post, loop)
        self.vllm_config = plan.stage_vllm_config
        self._stage_hf_config = self.vllm_config.model_config.hf_config
        self._encoder, self._decoder = MsgpackEncoder(), MsgpackDecoder(OmniEngineCoreOutputs)

    async def add_request_async(self, request: Any) -> None:
        omni_request_id = omni_request_id_in(request.request_id)
        for item in request.mm_features or ():
            # Each front end counts these from zero, and an engine would take one's picture for another's.
            if item.identifier.startswith("renderer"):
                item.identifier = f"{omni_request_id}-{item.identifier}"
        self._post(self.stage_id, omni_request_id, messages.order("add", self._encoder.encode(request)))

    def check_stop_tokens(self, params: Any) -> None:
        """One past the vocabulary could end the engine. vLLM checks only the first stage's."""
        own = {*(params.stop_token_ids or ())} - {*(self.default_sampling_params.stop_token_ids or ())}
        if own and max(own) >= self.vllm_config.model_config.get_vocab_size():
            raise RequestError(f"stage {self.stage_id} has no token {max(own)}", param="stop_token_ids")

    async def get_output_async(self) -> Any:
        return await self._outputs.get()

    def process_engine_inputs(self, *arguments: Any, **options: Any) -> Any:
        try:
            return StageEngineCoreClientBase.process_engine_inputs(self, *arguments, **options)
        except OmniClientError:
            raise
        except Exception as error:  # any other would end the orchestrator, and all requests with it
            raise OmniClientError(f"{type(error).__name__}: {error}", status_code=500) from error

    def _read(self, frames: list[bytearray]) -> Any:
        batch = self._decoder.decode(frames)
        StagePool._rehydrate_pooling_output_payloads(batch)
        return batch


class DiffusionProxy(Proxy):
    async def add_request_async(self, request: str, prompt: Any, settings: Any, **where_from: Any) -> None:
        order = {
            "id": request,
            "prompt": prompt,
            "settings": StageDiffusionClient._sampling_params_to_dict(settings),
        }
        self._post(
            self.stage_id,
            omni_request_id_in(request),
            messages.order("add", [OmniSerializer.serialize(order)]),
        )

    def get_diffusion_output_nowait(self) -> Any:
        return None if self._outputs.empty() else self._outputs.get_nowait()

    def _read(self, frames: list[bytearray]) -> Any:
        return OmniSerializer.deserialize(frames[0])
