"""vLLM-Omni's `AsyncOmni`, with proxies for stages."""

import asyncio
import logging
import os
from collections.abc import Callable
from typing import Any

from huggingface_hub import snapshot_download
from vllm_omni.engine import omni_engine_base
from vllm_omni.engine.duplex.contracts import duplex_session_id_from_request_id
from vllm_omni.engine.duplex.events import error_event
from vllm_omni.engine.messages import ErrorMessage
from vllm_omni.engine.stage_runtime import StageRuntime
from vllm_omni.entrypoints import omni_base
from vllm_omni.entrypoints.async_omni import AsyncOmni
from vllm_omni.entrypoints.duplex_omni import DuplexOmni

from omnistage.engines.vllm_omni.config.deploy import WEIGHTS, Deployment
from omnistage.engines.vllm_omni.orchestrator.proxies import DiffusionProxy, Post, Proxy, TokenProxy
from omnistage.engines.vllm_omni.request_ids import omni_request_id_in
from omnistage.engines.vllm_omni.stage.stage_engines import START_SECONDS

logger = logging.getLogger(__name__)


class ProxiedAsyncOmni(AsyncOmni):  # type: ignore[misc]
    def __init__(self, deployment: Deployment, post: Post) -> None:
        self.proxies: list[Proxy] = []
        self.tuners: dict[str, Callable[[list[Any]], list[Any]]] = {}
        """For each request: what lays the request's settings over those that vLLM-Omni has chosen."""
        proxies = self.proxies

        class Proxied(StageRuntime):  # type: ignore[misc]
            def _initialize_stage_replicas(self, plans: list[Any], timeout: int) -> dict[int, list[Proxy]]:
                for plan in (stage.replicas[0] for stage in plans):
                    kind = DiffusionProxy if plan.metadata.stage_type == "diffusion" else TokenProxy
                    proxies.append(kind(plan, post, asyncio.get_running_loop()))
                return {proxy.stage_id: [proxy] for proxy in proxies}

        def create_runtime(stage_configs: list[Any], model: str, config_path: str, **options: Any) -> Proxied:
            kept = {name: options[name] for name in ("stage_init_timeout", "async_chunk", "tokenizer")}
            return Proxied(stage_configs, model, config_path, **kept)

        omni_engine_base.create_stage_runtime = create_runtime
        omni_base.omni_snapshot_download = _fetch_all_but_weights
        os.environ.setdefault("VLLM_OMNI_EVENT_DRIVEN_ORCH", "1")  # or it polls every millisecond
        super().__init__(
            model=deployment.model,
            deploy_config=deployment.file,
            trust_remote_code=deployment.trust_remote_code,
            init_timeout=START_SECONDS,
            **deployment.overrides,
        )

    def generate(self, *, request_id: str, sampling_params_list: list[Any], **options: Any) -> Any:
        tuned = self.tuners[omni_request_id_in(request_id)](sampling_params_list)
        for proxy, params in zip(self.proxies, tuned, strict=False):
            if isinstance(proxy, TokenProxy):
                proxy.check_stop_tokens(params)
        return super().generate(request_id=request_id, sampling_params_list=tuned, **options)


class ProxiedDuplexOmni(ProxiedAsyncOmni, DuplexOmni):  # type: ignore[misc]
    """It has sessions too."""

    def _route_engine_message(self, message: Any) -> Any:
        """vLLM-Omni would end a session whose request has failed, and tell nobody why."""
        if isinstance(message, ErrorMessage) and (
            session := duplex_session_id_from_request_id(message.request_id)
        ):
            logger.error("session %s failed at stage %s: %s", session, message.stage_id, message.error)
            if handle := self._handles.get(session):
                handle._deliver(
                    error_event("engine_error", "the model has failed; its conductor's log says why")
                )
            return True
        return super()._route_engine_message(message)


def _fetch_all_but_weights(model: str) -> str:
    if not os.path.exists(model) and ":" not in model and not os.environ.get("HF_HUB_OFFLINE"):
        snapshot_download(model, ignore_patterns=WEIGHTS)
    return model
