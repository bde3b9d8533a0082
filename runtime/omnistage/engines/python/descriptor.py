"""A stage's `python` field, and what follows from it."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field

from omnistage.spec.base import Model
from omnistage.spec.descriptor import Source
from omnistage.spec.faults import Fault

if TYPE_CHECKING:
    from omnistage.engine import Engine
    from omnistage.engines.context import EngineContext
    from omnistage.spec.pipeline import OmniPipeline
    from omnistage.spec.preflight.surroundings import Surroundings
    from omnistage.spec.stage import Stage


class LocalReference(Model):
    """An object in the pipeline's namespace."""

    name: str = Field(min_length=1, max_length=253)
    """The object's name."""


class PythonSource(Source):
    """An `omnistage.Engine` of your own."""

    class_: str = Field(alias="class", pattern=r"^[A-Za-z_][\w.]*:[A-Za-z_][\w.]*$", max_length=512)
    """`module:Class`. Imported from the file's folder locally; from the image or ConfigMap in a cluster."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the class."""
    config_map_ref: LocalReference | None = None
    """A ConfigMap of Python files to import from. Editing it rolls the stage."""

    summary = "Run a class of your own."
    image = "worker-python"
    can_call = True
    can_sleep = True

    def create(self, stage: "Stage", context: "EngineContext") -> "Engine":
        from omnistage.engines.python.loading import load

        return load(self, context.code)

    def preflight(
        self, stage: "Stage", pipeline: "OmniPipeline", surroundings: "Surroundings"
    ) -> Iterator[Fault]:
        from omnistage.engines.python.preflight import faults

        return faults(self, stage, pipeline, surroundings)

    @property
    def code_config_map(self) -> str | None:
        return self.config_map_ref.name if self.config_map_ref else None

    def layout(self, stages: Sequence["Stage"]) -> Any:
        return self.manifest()

    @property
    def weights(self) -> Any:
        return self.class_, self.options


SOURCE = PythonSource
