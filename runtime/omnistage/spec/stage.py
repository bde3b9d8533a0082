"""One stage of a pipeline."""

from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, create_model
from pydantic.alias_generators import to_camel

from omnistage.engines import FOLDERS
from omnistage.spec.base import MAX_STAGES, REQUEST, Kind, Output, Routing, StageName
from omnistage.spec.descriptor import Source
from omnistage.spec.fields.pods import EnvVar, Gpu, PodFields
from omnistage.spec.fields.scaling import Autoscaling, Rollout

ENGINES: Mapping[str, type[Source]] = {
    to_camel(folder): import_module(f"omnistage.engines.{folder}.descriptor").SOURCE for folder in FOLDERS
}
"""By the stage's field for each."""
CALLERS = " or ".join(f"`{name}`" for name, source in ENGINES.items() if source.can_call)


class StageDefaults(PodFields):
    """Settings for every stage. A stage's own win; maps and `env` are merged."""

    replicas: int = Field(default=1, ge=0, le=10_000)
    """How many pods run the stage."""
    autoscaling: Autoscaling | None = None
    """Follow the stage's queue depth, in place of `replicas`."""
    rollout: Rollout = Rollout()
    """How the stage's pods are replaced."""
    max_concurrency: int | None = Field(default=None, ge=1, le=65_536)
    """Requests that one replica works on at once. Each engine has a default."""
    stuck_seconds: int = Field(default=300, ge=1, le=86_400)
    """A replica that has work to compute and shows no progress for this long fails its liveness probe."""
    gpu: Gpu | None = None
    """Run on GPU nodes. Unset, the stage runs on the CPU."""
    image: str | None = Field(default=None, pattern=r"^\S+$", max_length=1024)
    """The container image. Unset, the operator picks one for the engine."""
    env: list[EnvVar] = Field(default_factory=list, max_length=256)
    """The container's environment variables."""


class _CommonFields(StageDefaults):
    name: StageName
    """The stage's name, unique in the pipeline. `request` and `gateway` are taken."""
    inputs: list[StageName] = Field(default=[REQUEST], min_length=1, max_length=MAX_STAGES)
    """The stages that this one reads. `request` is the client's request."""
    calls: list[StageName] = Field(
        default_factory=list,
        max_length=MAX_STAGES,
        description=f"For a {CALLERS} stage: those that it may call. "
        "One with no `inputs` runs only when it is called.",
    )
    output: Output | None = None
    """What the client gets from this stage. `transcript` is what the user said, and `none` is nothing."""
    routing: Routing | None = None
    """`prefix` keeps a conversation on one replica, and is a language model's default."""
    accepts: list[Kind] | None = Field(default=None, min_length=1, max_length=8)
    """The chunk types that the stage takes; the others pass it by. Each engine has a default."""
    params: dict[str, Any] = Field(default_factory=dict)
    """Defaults for a request's settings at this stage, such as `temperature` or `voice`."""
    colocate_with: StageName | None = None
    """Run in that stage's pod, on its GPUs, and scale with it."""
    nodes: int = Field(default=1, ge=1, le=64)
    """Pods in one replica, for a model that no one node holds. `gpu` and `resources` are for each pod."""


if TYPE_CHECKING:
    _AllFields = _CommonFields
else:
    _AllFields = create_model(
        "_AllFields",
        __base__=_CommonFields,
        **{
            folder: (source | None, Field(default=None, description=source.summary))
            for folder, source in zip(FOLDERS, ENGINES.values(), strict=True)
        },
    )


class Stage(_AllFields):
    """A step of the graph, run by pods of its own."""

    @property
    def source(self) -> Source:
        source: Source = next(filter(None, (getattr(self, folder) for folder in FOLDERS)))
        return source

    @property
    def engine(self) -> str:
        """The name of the field that holds `source`."""
        return next(to_camel(folder) for folder in FOLDERS if getattr(self, folder))

    @property
    def places_work(self) -> bool:
        """Its pods find other stages' replicas and queue for them, as a gateway does."""
        return self.is_conductor or bool(self.calls)

    @property
    def is_conductor(self) -> bool:
        return self.source.is_conductor

    @property
    def replica_gpus(self) -> int:
        """What all pods of one replica hold. A colocated stage has none of its own."""
        return self.nodes * self.gpu.count if self.gpu and not self.colocate_with else 0

    def pod_mates(self, stages: Sequence[Self]) -> list[Self]:
        """This host, then the stages that run in its pod."""
        return [self, *(stage for stage in stages if stage.colocate_with == self.name and stage is not self)]


def image_owner(mates: Iterable[Stage]) -> Source | None:
    """The source whose image can run all these stages, if one can."""
    sources = [stage.source for stage in mates]
    needed = {module for source in sources for module in source.modules}
    return next((source for source in sources if needed <= set(source.modules)), None)
