"""What a stage's `args` say of its pod. vLLM-Omni's stages have the same flags, and may share the pod."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import AfterValidator

from omnistage.engines.vllm.nodes.rules import flag_faults
from omnistage.spec.descriptor import Source
from omnistage.spec.faults import Fault, Path

if TYPE_CHECKING:
    from omnistage.spec.pipeline import OmniPipeline
    from omnistage.spec.stage import Stage

MEMORY_FLAG = "gpu-memory-utilization"
EXPERTS_FLAG = "enable-return-routed-experts"
TENSOR_PARALLEL_FLAG = "tensor-parallel-size"
PIPELINE_PARALLEL_FLAG = "pipeline-parallel-size"
PARALLEL_FLAGS = (TENSOR_PARALLEL_FLAG, PIPELINE_PARALLEL_FLAG, "data-parallel-size")
USABLE_MEMORY = 0.9
"""Of a GPU's memory. The rest is for each process's CUDA context, which vLLM does not count."""
_LEAST_MEMORY = 0.01
TENSOR_FLAGS = ("revision", "dtype", "kv-cache-dtype", "block-size", "quantization", TENSOR_PARALLEL_FLAG)


def _one_spelling(args: dict[str, Any]) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for key, value in args.items():
        flag = key.lstrip("-").replace("_", "-")
        if flag in flags:
            raise ValueError(f"the flag {flag!r} is given twice; keep one")
        if flag == "model":
            raise ValueError("the model is not a flag here; set the engine's `model`")
        flags[flag] = value
    return flags


Flags = Annotated[dict[str, Any], AfterValidator(_one_spelling)]


class SourceWithArgs(Source):
    if TYPE_CHECKING:  # each subclass has them as fields, with its own descriptions
        model: str
        args: Flags

    requests = (500, 2048)
    usual_capacity: ClassVar[int]
    other_parallel_flags: ClassVar[tuple[str, ...]] = ()
    """With one of these, the engine has a use for GPUs that `PARALLEL_FLAGS` leave."""

    @property
    def gives_routed_experts(self) -> bool:
        return self.args.get(EXPERTS_FLAG) is True

    @property
    def likely_capacity(self) -> int:
        flag = str(self.args.get("max-num-seqs", ""))
        return (flag.isdecimal() and int(flag)) or self.usual_capacity

    def on_gpus(self, stage: "Stage", mates: Sequence["Stage"]) -> dict[str, Any]:
        shares = _memory_shares(mates)
        silent = [name for name, share in shares.items() if share is None]
        if len(mates) == 1 or stage.name not in silent:
            return {}
        left = USABLE_MEMORY - sum(filter(None, shares.values()))
        return {"args": self.args | {MEMORY_FLAG: round(left / len(silent), 3)}}

    @property
    def spans_nodes(self) -> bool:
        return not self.is_conductor

    def layout(self, stages: Sequence["Stage"]) -> Any:
        sizes = [each.manifest() for each in self.parallelism(stages).values()]
        if any(stage.source is self and stage.nodes > 1 for stage in stages):
            sizes.append({PIPELINE_PARALLEL_FLAG: self.args.get(PIPELINE_PARALLEL_FLAG)})
        return [self.model, {flag: self.args.get(flag) for flag in TENSOR_FLAGS}, *sizes]

    @classmethod
    def faults(cls, pipeline: "OmniPipeline") -> Iterator[Fault]:
        for index, stage in enumerate(pipeline.stages):
            at: Path = ("spec", "stages", index, "gpu")
            if (source := cls.of(stage)) and not source.is_conductor:
                yield from source._count_faults(stage, at)
                if stage.nodes > 1:
                    args = ("spec", "stages", index, stage.engine, "args")
                    yield from flag_faults(source.args, stage.nodes, gpus_used(source.args), args)
            if stage.gpu and not stage.colocate_with and len(mates := stage.pod_mates(pipeline.stages)) > 1:
                shares = _memory_shares(mates)
                # A pod may hold both engines. That of its first stage speaks for all.
                if any(cls.of(mate) for mate in mates if mate.name == next(iter(shares), None)):
                    yield from _memory_faults(shares, at)

    def _count_faults(self, stage: "Stage", at: Path) -> Iterator[Fault]:
        flags = self.args
        if not stage.gpu or (used := gpus_used(flags)) is None:
            return
        # A guest may use some of its host's GPUs.
        has_other_uses = stage.colocate_with or flags.keys() & self.other_parallel_flags
        gpus = stage.nodes * stage.gpu.count
        if used > gpus or (used < gpus and not has_other_uses):
            given = " and ".join(f"{flag} {flags[flag]}" for flag in PARALLEL_FLAGS if flag in flags)
            message = f"with {given} the model uses {used} of them, but gpu.count is {stage.gpu.count}"
            message += f" on each of {stage.nodes} nodes" if stage.nodes > 1 else ""
            yield Fault((*at, "count"), f"the GPUs do not add up: {message}; make the two agree")


def gpus_used(flags: dict[str, Any]) -> int | None:
    """None if the flags do not say, or say it in a way that is vLLM's to judge."""
    sizes = [str(flags[flag]) for flag in PARALLEL_FLAGS if flag in flags]
    return prod(map(int, sizes)) if sizes and all(size.isdecimal() for size in sizes) else None


def _memory_shares(mates: Sequence["Stage"]) -> dict[str, float | None]:
    """The share of the GPU that each stage with a model on it names, if it does."""
    shares: dict[str, float | None] = {}
    for stage in mates:
        if (source := SourceWithArgs.of(stage)) and not source.is_conductor:
            try:
                shares[stage.name] = float(source.args[MEMORY_FLAG])
            except KeyError:
                shares[stage.name] = None
            except (TypeError, ValueError):
                shares[stage.name] = 0.0
    return shares


def _memory_faults(asked: dict[str, float | None], at: Path) -> Iterator[Fault]:
    """The stages that named no share have by now been given what the others left."""
    shares = {name: share or 0.0 for name, share in asked.items()}
    if round(sum(shares.values()), 6) > 1 or min(shares.values()) < _LEAST_MEMORY:
        listed = ", ".join(f"{name} {max(share, 0):g}" for name, share in shares.items())
        advice = f"give each a {MEMORY_FLAG}, {USABLE_MEMORY} or so in all"
        yield Fault(at, f"the stages of this pod do not fit in its GPU's memory ({listed}); {advice}")
