"""Starts one stage of a vLLM-Omni pipeline, under its real stage id, with none of the others."""

from argparse import Namespace
from collections.abc import Awaitable, Sequence
from types import SimpleNamespace
from typing import Any

from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm_omni.config.resolver import resolve_omni_config
from vllm_omni.engine import OmniEngineCoreOutputs, OmniEngineCoreRequest, stage_runtime
from vllm_omni.engine.stage_engine_core_client import StageEngineCoreClientBase
from vllm_omni.entrypoints.omni_base import omni_snapshot_download

from omnistage.engines.vllm.adapters import Adapters
from omnistage.engines.vllm.admin.ranks import Ranks
from omnistage.engines.vllm.admin.weights import Weights
from omnistage.engines.vllm.faults import SetupError
from omnistage.engines.vllm.nodes.executor import NodeExecutor
from omnistage.engines.vllm_omni.config.deploy import Deployment
from omnistage.engines.vllm_omni.config.rules import PERSONAPLEX
from omnistage.engines.vllm_omni.messages import Frame
from omnistage.engines.vllm_omni.stage.diffusion_engine import DiffusionEngine
from omnistage.engines.vllm_omni.stage.stage_engine import Output, StageEngine

START_SECONDS = 24 * 3600
"""A pod's startup probe decides how long a model may take."""
_CONTROL = (
    "collective_rpc",
    "sleep",
    "wake_up",
    "reset_prefix_cache",
    "reset_mm_cache",
    "reset_encoder_cache",
)
"""What vLLM's `EngineClient` has of its core client."""


class TokenEngine:
    """A stage that vLLM's engine runs: a language model, or a decoder such as code2wav."""

    def __init__(self, client: Any, ranks: Ranks, model: str) -> None:
        self.client, self._ranks = client, ranks
        config = client.vllm_config
        self.deterministic: bool = config.model_config.worker_type == "generation"
        self._control: Any = SimpleNamespace(
            vllm_config=config,
            model_config=config.model_config,
            **{name: getattr(client, f"{name}_async") for name in _CONTROL},
        )
        flags = Namespace(
            model=model,
            revision=config.model_config.revision,
            hf_token=config.model_config.hf_token,
            download_dir=config.load_config.download_dir,
        )
        self.weights = Weights(self._control, flags, Adapters({}, flags))
        self.chunked: bool = client.vllm_config.model_config.async_chunk
        self.capacity: int = client.vllm_config.scheduler_config.max_num_seqs
        if config.model_config.model_stage == PERSONAPLEX:  # which cannot compute a preempted session again
            blocks = -(-config.model_config.max_model_len // config.cache_config.block_size)
            self.capacity = max(1, min(self.capacity, (config.cache_config.num_gpu_blocks - 1) // blocks))
        self._decoder, self._encoder = MsgpackDecoder(OmniEngineCoreRequest), MsgpackEncoder()

    async def set_up(self, first_model: str) -> None:
        if not self.deterministic:
            await self._control.collective_rpc("allow_forced_tokens")
        if self._control.model_config.enable_return_routed_experts:
            await self._control.collective_rpc("allow_routed_experts")
        if self._control.model_config.hf_config.model_type == PERSONAPLEX:
            await self._control.collective_rpc("mend_personaplex", args=(self.capacity, first_model))

    def prepare(self, frames: Sequence[Frame]) -> tuple[str, Awaitable[None]]:
        request = self._decoder.decode(frames)
        return request.request_id, self.client.add_request_async(request)

    async def abort(self, requests: list[str]) -> None:
        await self.client.abort_requests_async(requests)

    async def call_ranks(self, method: Any, args: Any, kwargs: Any) -> list[dict[str, Any]]:
        return await self._ranks.call_allowed(self._control, method, args, kwargs)

    async def outputs(self) -> list[Output]:
        batch = await self.client.get_output_async()
        return [
            Output(
                output.request_id,
                self._encoder.encode(OmniEngineCoreOutputs(outputs=[output], timestamp=batch.timestamp)),
                output.finish_reason is not None and not output.is_segment_finished,
                bool(output.is_segment_finished),
            )
            for output in batch.outputs
        ]


def start_stage(deployment: Deployment, stage_id: int, executor: NodeExecutor | None = None) -> StageEngine:
    runtime, plan, ranks = plan_stage(deployment, stage_id, executor)
    client, stage = runtime._initialize_replica(plan, START_SECONDS), plan.stage_cfg
    if ranks:
        return TokenEngine(client, ranks, deployment.model)
    capacity = stage.scheduler_config.max_num_seqs or 1
    return DiffusionEngine(client, capacity, deployment.on_cpu, bool(stage.model_config.enable_sleep_mode))


def plan_stage(
    deployment: Deployment, stage_id: int, executor: NodeExecutor | None
) -> tuple[Any, Any, Ranks | None]:
    """A diffusion stage has no `Ranks`. A node's part of the executor is then under way."""
    if executor and deployment.topology.parts[stage_id].is_diffusion:
        raise SetupError("vLLM-Omni runs a diffusion stage on one node: remove `nodes`")
    model = omni_snapshot_download(deployment.model)
    resolved = resolve_omni_config(
        model,
        trust_remote_code=deployment.trust_remote_code,
        deploy_config_path=deployment.file,
        cli_overrides=deployment.overrides,
        stage_overrides=None,
        strategy_config_path=None,
    )
    stages = list(resolved.stage_configs)
    build = stage_runtime.build_vllm_config

    def build_only_ours(stage: Any, *arguments: Any, **options: Any) -> Any:
        if stage.stage_id != stage_id:
            return None, None
        if deployment.routed_experts:  # which a deploy file may not name
            options["engine_args_dict"] = options["engine_args_dict"] | {"enable_return_routed_experts": True}
        if executor:
            own = options["engine_args_dict"]
            options["engine_args_dict"] = own | executor.arguments(own.get("distributed_executor_backend"))
            options["headless"] = executor.node.rank > 0
        return build(stage, *arguments, **options)

    stage_runtime.build_vllm_config = build_only_ours
    # It would look for the route to a public address, to tell other stages where this one is.
    StageEngineCoreClientBase._detect_local_ip = staticmethod(lambda: "127.0.0.1")
    chunked = any(stage.connector_config.async_chunk for stage in stages)
    runtime = stage_runtime.StageRuntime(
        stages, model, resolved.config_path, stage_init_timeout=START_SECONDS, async_chunk=chunked
    )
    (plan,) = runtime._prepare_stage_plans()[stage_id].replicas
    # On the CPU all stages here would start one by one. A leader would be asked for all nodes' GPUs.
    if deployment.on_cpu or executor:
        stage_runtime.acquire_device_locks = lambda *_, **__: []
    if plan.metadata.stage_type == "diffusion":
        return runtime, plan, None
    ranks = Ranks(plan.stage_vllm_config.parallel_config, f"{__package__}.rank_methods.OmniRankMethods")
    if deployment.routed_experts:
        scheduling = plan.stage_vllm_config.scheduler_config
        scheduling.scheduler_cls = f"{__package__}.routed_experts.{scheduling.get_scheduler_cls().__name__}"
    if executor:
        executor.start(plan.stage_vllm_config)
    return runtime, plan, ranks
