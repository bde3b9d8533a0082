"""The deploy file that vLLM-Omni gets: its own defaults for the model, under the stages' `args`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from math import prod
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import snapshot_download
from vllm.model_executor.models import registry
from vllm_omni.config.stage_config import StageDeployConfig
from vllm_omni.diffusion.data import DiffusionParallelConfig, OmniDiffusionConfig
from vllm_omni.engine.arg_utils import OmniEngineArgs
from vllm_omni.platforms import current_omni_platform

from omnistage.engines.vllm.args import EXPERTS_FLAG
from omnistage.engines.vllm.faults import SetupError
from omnistage.engines.vllm_omni.config.rules import (
    CONDUCTOR_ARGS,
    CONDUCTOR_SLOTS,
    MODEL_WIDE_ARGS,
    NO_TURNS,
    PERSONAPLEX,
)
from omnistage.engines.vllm_omni.config.topology import Part, Topology, topology_of
from omnistage.engines.vllm_omni.descriptor import VllmOmniSource
from omnistage.engines.vllm_omni.plugins import DEFAULT_CONNECTOR
from omnistage.spec.descriptor import Parallelism
from omnistage.spec.faults import suggest
from omnistage.spec.stage import Stage

ON_CPU: Mapping[str, Any] = {
    "enforce_eager": True,
    "async_scheduling": False,
    "moe_backend": "auto",
    "distributed_executor_backend": "uni",
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 1 << 30,
}
"""Between vLLM-Omni's defaults, which are for GPUs, and a stage's own `args`."""
SETTINGS, SETTINGS_OF_DIFFUSION = (StageDeployConfig, OmniEngineArgs), OmniDiffusionConfig
WEIGHTS = ["*.safetensors", "*.bin", "*.gguf", "*.pth", "*.ckpt"]
_TENSOR = "tensor_parallel_size"
PARALLEL = (_TENSOR, "pipeline_parallel_size", "data_parallel_size")
_SEQUENCE_DEGREES = ("ulysses_degree", "ring_degree", "allgather_degree")
_NESTED = "parallel_config"
_FOR_DEVICES = (*PARALLEL, "compilation_config", "attention_backend", "attention_config", "kv_cache_dtype")


@dataclass(frozen=True)
class Deployment:
    model: str
    topology: Topology
    trust_remote_code: bool | None
    on_cpu: bool
    file: str | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    """For a model with no pipeline, which takes no file."""
    is_duplex: bool = False
    routed_experts: bool = False


def deploy(
    source: VllmOmniSource, stages: Sequence[Stage], parallelism: Mapping[str, Parallelism], folder: Path
) -> Deployment:
    """`stages` is a member itself, or all of a conductor's members."""
    args = {each.stage: each.args for each in map(VllmOmniSource.of, stages) if each}
    first = next(iter(args.values()))
    trust = first.get("trust-remote-code")
    topology = topology_of(source.model, first.get("pipeline"), bool(trust))
    conducting = source.stage not in args
    _check_names(source.model, list(args), topology.names, conducting)
    if (is_duplex := first.get("session-mode") == "duplex") and not topology.has_sessions:
        raise SetupError(f"vLLM-Omni has no full-duplex sessions for {source.model!r}: remove `session-mode`")
    if topology.name == PERSONAPLEX and not is_duplex:
        raise SetupError(NO_TURNS)
    if topology.name == PERSONAPLEX and first.get("model-runner") == "v2":
        raise SetupError("PersonaPlex makes no speech on the V2 model runner: remove `model-runner`")
    model = located(source.model, topology, first, WEIGHTS if conducting else ())
    on_cpu = current_omni_platform.device_type == "cpu"
    if on_cpu:  # vLLM looks at a model's class in a new process, to keep CUDA out of this one: a third import
        registry._run_in_subprocess = lambda inspect: inspect()
    content = topology.defaults(platform=current_omni_platform.device_name.lower())
    for part, entry in zip(topology.parts, content["stages"], strict=True):
        # vLLM-Omni names each KV shard by the ranks of both ends, which it reads from both their entries.
        spread = parallelism.get(part.name, Parallelism())
        own = _settings(part, entry, args.get(part.name, spread.args))
        if conducting:  # it only reads the stages' configurations, and has none of their devices
            own = {key: value for key, value in own.items() if key not in (*_FOR_DEVICES, *ON_CPU)}
        if on_cpu or conducting:
            own.pop("enable_sleep_mode", None)  # vLLM refuses it here, where it sleeps without
            for key in _FOR_DEVICES:
                entry.pop(key, None)
            entry.pop("distributed_executor_backend", None)
            entry |= {"enforce_eager": True} if part.is_diffusion else ON_CPU
            if (topology.name, part.name) == ("qwen2_5_omni", "code2wav"):
                entry["dtype"] = "float32"  # its inputs are, and the CPU has no autocast to join the two
        _place(entry, part, own)
        if spread.gpus and not on_cpu:
            _fill_gpus(entry, own, spread.gpus)
    if topology.pipeline is None:
        overrides = {k: v for k, v in content["stages"][0].items() if k not in ("stage_id", "devices")}
        return Deployment(model, topology, trust, on_cpu, overrides=overrides)
    if parallelism:
        _check_kv_ranks(topology, content["stages"])
    _share(content, first)
    if is_duplex:  # a session has a slot at each stage, and waits for them as any request does
        own = content["stages"][0 if conducting else topology.names.index(source.stage)]
        slots = CONDUCTOR_SLOTS if conducting else own.get("max_num_seqs") or CONDUCTOR_SLOTS
        content["duplex_session"] = (content.get("duplex_session") or {}) | {"max_sessions": slots}
    if on_cpu:
        content["model_runner"] = "v1"
    file = folder / "deploy.yaml"
    file.write_text(yaml.safe_dump(content))
    modes = {"is_duplex": is_duplex, "routed_experts": source.gives_routed_experts}
    return Deployment(model, topology, trust, on_cpu, str(file), {}, **modes)


def located(model: str, topology: Topology, args: Mapping[str, Any], without: Sequence[str] = ()) -> str:
    """PersonaPlex opens its voices and its codec by path, so it needs a folder."""
    if topology.name != PERSONAPLEX or Path(model).exists():
        return model
    revision, token, cache = map(args.get, ("revision", "hf-token", "download-dir"))
    return snapshot_download(
        model, revision=revision, token=token, cache_dir=cache, ignore_patterns=[*without]
    )


def _check_names(model: str, given: list[str], names: list[str], conducting: bool) -> None:
    known = f"the stages of {model!r} are {' -> '.join(names)}; `omnistage init` writes them all"
    for name in given:
        if name not in names:
            raise SetupError(f"there is no stage {name!r}: {known}")
    if conducting and given != names:
        missing = [name for name in names if name not in given]
        fault = f"no stage runs {' or '.join(missing)}" if missing else "the `inputs` are out of order"
        raise SetupError(f"{fault}: {known}")


def _settings(part: Part, defaults: Mapping[str, Any], args: Mapping[str, Any]) -> dict[str, Any]:
    ours = (*MODEL_WIDE_ARGS, *CONDUCTOR_ARGS, EXPERTS_FLAG)
    own = {flag.replace("-", "_"): value for flag, value in args.items() if flag not in ours}
    classes = (*SETTINGS, *([SETTINGS_OF_DIFFUSION] if part.is_diffusion else []))
    known = {*defaults, *(each.name for class_ in classes for each in fields(class_))}
    for key in own.keys() - known:
        raise SetupError(f"stage {part.name!r} has no setting {key!r} in vLLM-Omni; {suggest(key, known)}")
    return own


def _place(entry: dict[str, Any], part: Part, own: Mapping[str, Any]) -> None:
    if part.is_diffusion and (entry.get(_NESTED) or own.get(_NESTED)):  # which would win over the flat ones
        flat = {each.name: own[each.name] for each in fields(DiffusionParallelConfig) if each.name in own}
        own = _merged({_NESTED: flat}, own)
    entry |= _merged(entry, own)
    # A pod has one replica, and sees only its own GPUs.
    entry.pop("devices", None)
    entry.pop("num_replicas", None)
    if not part.is_diffusion:
        entry["mm_processor_cache_gb"] = 0  # it takes for granted that an engine has one front end


def _merged(default: Any, own: Any, key: str = "") -> Any:
    """Whatever the user does not speak of keeps its default, at any depth."""
    if key == "compilation_config" and isinstance(own, str):  # as on vLLM's command line
        own = yaml.safe_load(own)
    if isinstance(default, Mapping) and isinstance(own, Mapping):
        return {**default, **{name: _merged(default.get(name), value, name) for name, value in own.items()}}
    if key == "custom_ops" and isinstance(default, list) and isinstance(own, list):  # each is +op or -op
        named = {str(op).lstrip("+-") for op in own}
        return own + [op for op in default if op[0] in "+-" and op[1:] not in named]
    return own


def _sizes(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {**settings, **(settings.get(_NESTED) or {})}


def _fill_gpus(entry: dict[str, Any], own: Mapping[str, Any], gpus: int) -> None:
    """Tensor parallelism takes the GPUs that the stage's other kinds of parallelism leave."""
    sizes = _sizes(entry)
    if _TENSOR in _sizes(own) or sizes.get("use_hsdp"):
        return

    def product(*keys: str) -> int:
        return prod(int(sizes.get(key) or 1) for key in keys)

    sequence = max(product(*_SEQUENCE_DEGREES), product("sequence_parallel_size"))
    size = max(1, gpus // (sequence * product(*PARALLEL[1:], "cfg_parallel_size")))
    (entry.get(_NESTED) or entry)[_TENSOR] = size


def _check_kv_ranks(topology: Topology, entries: Sequence[Mapping[str, Any]]) -> None:
    """vLLM-Omni would find this out only at a request."""
    for stage in topology.pipeline.stages:
        transfer = stage.omni_kv_config or entries[stage.stage_id].get("omni_kv_config") or {}
        for sender in stage.input_sources if transfer.get("need_recv_cache") else ():
            ends = {
                topology.names[i]: int(_sizes(entries[i]).get(_TENSOR) or 1) for i in (sender, stage.stage_id)
            }
            if max(ends.values()) % min(ends.values()):
                given = " and ".join(f"{name!r} has {size}" for name, size in ends.items())
                raise SetupError(
                    f"stages that pass KV blocks need tensor-parallel sizes of which one divides the other, "
                    f"but {given}; change `gpu.count` or `tensor-parallel-size`"
                )


def _share(content: dict[str, Any], args: Mapping[str, Any]) -> None:
    content["session_mode"] = "turn"
    for flag in (args.keys() & MODEL_WIDE_ARGS) - {"connector-extra"}:
        content[flag.replace("-", "_")] = args[flag]
    for connector in (content.get("connectors") or {}).values():
        connector["name"] = DEFAULT_CONNECTOR
        connector["extra"] = (connector.get("extra") or {}) | args.get("connector-extra", {})
