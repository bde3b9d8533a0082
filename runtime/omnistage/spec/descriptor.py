"""All that the spec, the operator and a worker ask of an engine."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field

from omnistage.spec.base import HELPER_ROLES, Model
from omnistage.spec.faults import Fault
from omnistage.spec.fields.access import SecretReference

if TYPE_CHECKING:
    from omnistage.engine import Engine
    from omnistage.engines.context import EngineContext
    from omnistage.spec.graph import Role
    from omnistage.spec.pipeline import OmniPipeline
    from omnistage.spec.preflight.surroundings import Surroundings
    from omnistage.spec.stage import Stage


class Parallelism(Model):
    """How one stage of a model is spread over GPUs."""

    gpus: int | None = None
    """That the stage is to fill. None for a guest, which uses as many of its host's as `args` say."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Those of its `args` that say how."""


class Source(Model):
    """What a stage runs. A subclass's fields are its engine's YAML, and the rest describes that engine.

    The operator and the gateway import each subclass, so only `create` may import what the engine runs on.
    """

    summary: ClassVar[str]
    """The description of the stage's field for this engine."""
    extra: ClassVar[str] = ""
    modules: ClassVar[tuple[str, ...]] = ()
    """What the extra brings. The engine's image also runs each engine that needs no others."""
    image: ClassVar[str]
    cpu_image: ClassVar[str | None] = None
    """For a pod with no GPU, if that is another."""
    requests: ClassVar[tuple[int, int]] = (100, 256)
    """Millicores and MiB on a CPU. A floor that a small node fits: a large model sets `resources`."""
    can_call: ClassVar[bool] = False
    can_sleep: ClassVar[bool] = False
    """Its engine may offer `sleep` and `wake`."""

    @abstractmethod
    def create(self, stage: "Stage", context: "EngineContext") -> "Engine": ...

    @classmethod
    def of(cls, stage: "Stage") -> Self | None:
        return source if isinstance(source := stage.source, cls) else None

    # Its place in the graph.

    @property
    def graph_role(self) -> "Role":
        """Which says what it takes and yields."""
        return "custom"

    @property
    def is_helper(self) -> bool:
        return self.graph_role in HELPER_ROLES

    @property
    def is_part(self) -> bool:
        """It is one part of a model: it exchanges tensors with the others."""
        return False

    @property
    def is_duplex(self) -> bool:
        """It keeps realtime sessions itself. Their events are its `Data`, in and out."""
        return False

    @property
    def gives_routed_experts(self) -> bool:
        return False

    @property
    def adapter_names(self) -> list[str]:
        """A client that puts one in `model` sets this stage's param `adapter`."""
        return []

    @classmethod
    def faults(cls, pipeline: "OmniPipeline") -> Iterable[Fault]:
        """Of this engine's stages. The graph may not be asked for yet."""
        return ()

    def preflight(
        self, stage: "Stage", pipeline: "OmniPipeline", surroundings: "Surroundings"
    ) -> Iterable[Fault]:
        """What would stop this stage at start, and what cannot be known. Paths begin at the stage."""
        return ()

    # A model of several stages, which the graph shows as one node.

    @property
    def is_conductor(self) -> bool:
        return False

    def members(self, stages: Sequence["Stage"]) -> list["Stage"]:
        """The stages that its model's conductor places work on, each after the one that it reads."""
        return []

    @classmethod
    def added_stages(cls, stages: Sequence["Stage"], defaults: dict[str, Any]) -> Iterable[dict[str, Any]]:
        """Those that the user need not write, as YAML."""
        return ()

    @classmethod
    def member_faults(cls, pipeline: "OmniPipeline") -> Iterable[Fault]:
        """With any of these, there is no graph to check."""
        return ()

    def parallelism(self, stages: Sequence["Stage"]) -> dict[str, Parallelism]:
        """What a member's worker is told of all members."""
        return {}

    # Its pods.

    @property
    def likely_capacity(self) -> int:
        """Autoscaling counts on it until a replica has said what it takes."""
        return 32

    @property
    def code_config_map(self) -> str | None:
        """The name in its field `configMapRef`. The files are mounted as `EngineContext.code`."""
        return None

    def environment(self, stage: "Stage") -> dict[str, str]:
        """Of a pod that this stage hosts."""
        return {}

    @property
    def credentials(self) -> dict[str, SecretReference | None]:
        """Variables that it sends elsewhere, each with its Secret. It gets only those that it is given."""
        return {}

    def on_gpus(self, stage: "Stage", mates: Sequence["Stage"]) -> dict[str, Any]:
        """The fields that it gets in a pod with GPUs. `mates[0]` is the pod's host."""
        return {}

    @property
    def spans_nodes(self) -> bool:
        """It takes `nodes`, and reads `EngineContext.node`."""
        return False

    def on_nodes(self, stage: "Stage") -> dict[str, Any]:
        """The fields that it gets in a replica of several pods."""
        return {}

    @property
    def peer_ports(self) -> range:
        """On which it moves tensors by itself, to or from the stages beside it that have some too."""
        return range(0)

    @property
    def address_variables(self) -> tuple[str, ...]:
        """Each is set to the pod's address."""
        return ()

    def layout(self, stages: Sequence["Stage"]) -> Any:
        """What gives its tensors their meaning, as JSON. A request never mixes pods that differ in it."""
        return None

    @property
    def weights(self) -> Any:
        """What names its model, as JSON. A weight update is kept for pods that agree in it."""
        return None
