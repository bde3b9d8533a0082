"""A stage's `vllm` field, and what follows from it."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from omnistage.engines.vllm.args import (
    PARALLEL_FLAGS,
    PIPELINE_PARALLEL_FLAG,
    TENSOR_PARALLEL_FLAG,
    Flags,
    SourceWithArgs,
)
from omnistage.engines.vllm.disaggregation.connectors import NIXL_HOST_VARIABLE, NIXL_PORTS, uses_nixl
from omnistage.spec.faults import Fault

if TYPE_CHECKING:
    from omnistage.engine import Engine
    from omnistage.engines.context import EngineContext
    from omnistage.spec.graph import Role
    from omnistage.spec.pipeline import OmniPipeline
    from omnistage.spec.preflight.surroundings import Surroundings
    from omnistage.spec.stage import Stage

Name = Annotated[str, Field(min_length=1, max_length=1024)]


class VllmSource(SourceWithArgs):
    """A model served by vLLM."""

    model: Name
    """A Hugging Face model name, or the path of a folder."""
    task: Literal["chat", "transcription", "embedding"] = "chat"
    """`chat` answers a conversation. `transcription` turns speech into text, `embedding` text to vectors."""
    role: Literal["prefill", "decode", "encode"] | None = None
    """Do one part of a chat model's work. A `decode` stage reads the `prefill` or `encode` stage."""
    min_prompt_tokens: int = Field(default=256, ge=0, le=10_000_000)
    """With `role: prefill`, a shorter prompt is left to `decode`, which is quicker than moving its cache."""
    adapters: dict[Name, Name] = Field(default_factory=dict, max_length=256)
    """LoRA adapters of a chat model: a name for clients' `model`, and a Hugging Face name or a folder."""
    args: Flags = Field(default_factory=dict)
    """Engine flags of `vllm serve`, such as `max-model-len: 2048`. `_` and `-` are the same."""

    summary = "Run a model on vLLM."
    extra = "vllm"
    modules = ("vllm",)
    image = "worker-vllm"
    cpu_image = "worker-vllm-cpu"
    usual_capacity = 128
    can_sleep = True

    @model_validator(mode="after")
    def _only_chat_is_split(self) -> Self:
        if self.role and self.task != "chat":
            raise ValueError(f"only a chat model's work can be split; remove `role: {self.role}` or `task`")
        if "min_prompt_tokens" in self.model_fields_set and self.role != "prefill":
            raise ValueError("`minPromptTokens` belongs on the stage with `role: prefill`")
        if self.adapters and (self.task != "chat" or self.role == "encode"):
            raise ValueError("only a chat model takes `adapters`, and its `encode` stage needs none")
        return self

    def create(self, stage: "Stage", context: "EngineContext") -> "Engine":
        from omnistage.engines.vllm.engine import VllmEngine
        from omnistage.engines.vllm.nodes.follower import VllmFollower

        return (VllmFollower if context.node and context.node.rank else VllmEngine)(self, context.node)

    def preflight(
        self, stage: "Stage", pipeline: "OmniPipeline", surroundings: "Surroundings"
    ) -> Iterator[Fault]:
        from omnistage.engines.vllm.preflight import faults

        return faults(self, stage, pipeline, surroundings)

    @property
    def graph_role(self) -> "Role":
        return self.role or self.task

    @property
    def is_part(self) -> bool:
        return self.role is not None

    @property
    def adapter_names(self) -> list[str]:
        return sorted(self.adapters)

    def layout(self, stages: Sequence["Stage"]) -> Any:
        return super().layout(stages) + ([self.adapters] if self.adapters else [])

    @classmethod
    def faults(cls, pipeline: "OmniPipeline") -> Iterator[Fault]:
        yield from super().faults(pipeline)
        yield from _split_faults(pipeline)

    def on_gpus(self, stage: "Stage", mates: Sequence["Stage"]) -> dict[str, Any]:
        fields = super().on_gpus(stage, mates)
        if stage is mates[0] and stage.gpu and stage.gpu.count > 1 and not self.args.keys() & PARALLEL_FLAGS:
            fields["args"] = fields.get("args", self.args) | {TENSOR_PARALLEL_FLAG: stage.gpu.count}
        if sleep_flags := _sleep_flags(mates[0]):
            fields["args"] = sleep_flags | fields.get("args", self.args)
        return fields

    def on_nodes(self, stage: "Stage") -> dict[str, Any]:
        """Tensors are split within a node, and layers between nodes, whose links are slower."""
        sizes = {
            TENSOR_PARALLEL_FLAG: stage.gpu.count if stage.gpu else 1,
            PIPELINE_PARALLEL_FLAG: stage.nodes,
        }
        if uses_nixl(self.args):  # which reads no cache that is split by layers
            sizes = {TENSOR_PARALLEL_FLAG: stage.replica_gpus or stage.nodes}
        return {
            "args": _sleep_flags(stage) | self.args | ({} if self.args.keys() & PARALLEL_FLAGS else sizes)
        }

    @property
    def peer_ports(self) -> range:
        return NIXL_PORTS if uses_nixl(self.args) else range(0)

    @property
    def address_variables(self) -> tuple[str, ...]:
        return (NIXL_HOST_VARIABLE,) if uses_nixl(self.args) else ()

    @property
    def weights(self) -> Any:
        return self.model, self.args.get("revision")


def _sleep_flags(host: "Stage") -> dict[str, Any]:
    return {"enable-sleep-mode": True} if host.gpu and host.autoscaling and host.autoscaling.sleeps else {}


def _split_faults(pipeline: "OmniPipeline") -> Iterator[Fault]:
    """Only the later parts of the same model can use what a `prefill` or `encode` stage makes."""
    readers = {"prefill": ("decode",), "encode": ("prefill", "decode")}
    accepts = {stage.name: set(stage.accepts or ()) for stage in pipeline.stages}
    parts = {stage.name: VllmSource.of(stage) for stage in pipeline.stages}
    for index, stage in enumerate(pipeline.spec.stages):
        at = ("spec", "stages", index)
        for place, name in enumerate(stage.inputs):
            if not (part := parts.get(name)) or part.role not in readers:
                continue
            if not (reader := parts[stage.name]) or reader.role not in readers[part.role]:
                message = f"stage {name!r} has `role: {part.role}`; its reader needs `vllm.role: decode`"
                yield Fault((*at, "inputs", place), message)
            elif reader.model != part.model:
                message = f"stage {name!r} runs {part.model!r}; both sides of a split need the same model"
                yield Fault((*at, "vllm", "model"), message)
            elif part.role == "prefill" and reader.adapters != part.adapters:
                message = f"stage {name!r} computes this one's prompt; give both the same `adapters`"
                yield Fault((*at, "vllm", "adapters"), message)
            elif part.role == "prefill" and accepts[stage.name] != accepts[name]:
                message = f"stage {name!r} computes this one's prompt; give both the same `accepts`"
                yield Fault((*at, "accepts"), message)


SOURCE = VllmSource
