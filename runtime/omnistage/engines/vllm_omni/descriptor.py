"""A stage's `vllmOmni` field, and the conductor that makes one node of a model's stages."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

from pydantic import Field

from omnistage.engines.vllm.args import PARALLEL_FLAGS, TENSOR_PARALLEL_FLAG, Flags, SourceWithArgs
from omnistage.engines.vllm_omni.config.rules import CONDUCTOR, member_faults
from omnistage.spec.descriptor import Parallelism
from omnistage.spec.faults import Fault

if TYPE_CHECKING:
    from omnistage.engine import Engine
    from omnistage.engines.context import EngineContext
    from omnistage.spec.graph import Role
    from omnistage.spec.pipeline import OmniPipeline
    from omnistage.spec.preflight.surroundings import Surroundings
    from omnistage.spec.stage import Stage

_INHERITED = ("env", "podTemplate", "drainSeconds", "disruptionBudget")
"""The conductor reads the model's files too, so it needs the same token and volumes. It gets no GPU."""
_CONDUCTORS = 2
"""Every request to the model crosses one."""


class VllmOmniSource(SourceWithArgs):
    """One stage of a model that vLLM-Omni supports. `omnistage init MODEL` writes them all."""

    model: str = Field(min_length=1, max_length=1024)
    """A Hugging Face model name, or the path of a folder. All stages of a model name the same."""
    stage: str = Field(min_length=1, max_length=128)
    """The stage's name in vLLM-Omni, such as `thinker`."""
    args: Flags = Field(default_factory=dict)
    """Engine settings of this stage, as in vLLM-Omni's deploy files. `_` and `-` are the same."""

    summary = "Run one stage of a vLLM-Omni model."
    extra = "omni"
    modules = ("vllm", "vllm_omni")
    image = "worker-vllm-omni"
    cpu_image = "worker-vllm-omni-cpu"
    usual_capacity = 32
    other_parallel_flags = (
        "parallel-config",
        "cfg-parallel-size",
        "sequence-parallel-size",
        "ulysses-degree",
        "ring-degree",
        "allgather-degree",
        "use-hsdp",
    )
    """A diffusion model's."""

    def create(self, stage: "Stage", context: "EngineContext") -> "Engine":
        from omnistage.engines.vllm_omni.orchestrator.conductor import Conductor
        from omnistage.engines.vllm_omni.stage.follower import MemberFollower
        from omnistage.engines.vllm_omni.stage.member import Member

        if context.node and context.node.rank:
            return MemberFollower(stage, context)
        return Conductor(stage, context) if self.is_conductor else Member(stage, context)

    def preflight(
        self, stage: "Stage", pipeline: "OmniPipeline", surroundings: "Surroundings"
    ) -> Iterator[Fault]:
        from omnistage.engines.vllm_omni.preflight import faults

        return faults(self, stage, pipeline, surroundings)

    @property
    def graph_role(self) -> "Role":
        return "omni"

    @property
    def is_part(self) -> bool:
        return True

    @property
    def is_duplex(self) -> bool:
        return self.args.get("session-mode") == "duplex"

    @property
    def is_conductor(self) -> bool:
        return self.stage == CONDUCTOR

    def members(self, stages: Sequence["Stage"]) -> list["Stage"]:
        members = [stage for stage in self._same_model(stages) if not stage.is_conductor]
        ordered: list[Stage] = []
        while members:
            waiting = {stage.name for stage in members}
            ordered.append(next((stage for stage in members if not waiting & set(stage.inputs)), members[0]))
            members.remove(ordered[-1])
        return ordered

    @classmethod
    def added_stages(cls, stages: Sequence["Stage"], defaults: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """A user who wants to size a conductor writes it out, as a stage with `vllmOmni.stage: conductor`."""
        names = (CONDUCTOR if number == 1 else f"{CONDUCTOR}-{number}" for number in count(1))
        free = (name for name in names if all(stage.name != name for stage in stages))
        fields = {key: value for key, value in defaults.items() if key in _INHERITED}
        fields["replicas"] = _CONDUCTORS
        if resources := defaults.get("resources"):
            fields["resources"] = {
                side: {name: amount for name, amount in amounts.items() if "/" not in name}
                for side, amounts in resources.items()
            }
        for model, source in {source.model: source for source in map(cls.of, stages) if source}.items():
            if not any(stage.is_conductor for stage in source._same_model(stages)):
                yield fields | {"name": next(free), "vllmOmni": {"model": model, "stage": CONDUCTOR}}

    @classmethod
    def member_faults(cls, pipeline: "OmniPipeline") -> Iterator[Fault]:
        stages = pipeline.spec.stages
        return member_faults(stages, {stage.name: source for stage in stages if (source := cls.of(stage))})

    def parallelism(self, stages: Sequence["Stage"]) -> dict[str, Parallelism]:
        """By vLLM-Omni's names. Empty if none has several GPUs or a parallel flag."""
        found = {}
        for member in self.members(stages):
            source = self.of(member)
            assert source
            flags = (*PARALLEL_FLAGS, *self.other_parallel_flags)
            args = {flag: source.args[flag] for flag in flags if flag in source.args}
            gpus = member.replica_gpus if member.gpu and not member.colocate_with else None
            found[source.stage] = Parallelism(gpus=gpus, args=args)
        return found if any(each.args or (each.gpus or 1) > 1 for each in found.values()) else {}

    def on_nodes(self, stage: "Stage") -> dict[str, Any]:
        """Few of its models can be split by layers."""
        size = {TENSOR_PARALLEL_FLAG: stage.replica_gpus or stage.nodes}
        return {} if self.args.keys() & PARALLEL_FLAGS else {"args": self.args | size}

    def environment(self, stage: "Stage") -> dict[str, str]:
        """A conductor may have its members' image, whose vLLM is built for GPUs."""
        return {"VLLM_TARGET_DEVICE": "cpu"} if self.is_conductor and not stage.gpu else {}

    @property
    def weights(self) -> Any:
        return self.model

    def _same_model(self, stages: Sequence["Stage"]) -> list["Stage"]:
        return [stage for stage in stages if (source := self.of(stage)) and source.model == self.model]


SOURCE = VllmOmniSource
