"""A stage's `openai` field, and what follows from it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from omnistage.spec.descriptor import Source
from omnistage.spec.faults import Fault
from omnistage.spec.fields.access import SecretReference

if TYPE_CHECKING:
    from omnistage.engine import Engine
    from omnistage.engines.context import EngineContext
    from omnistage.spec.graph import Role
    from omnistage.spec.pipeline import OmniPipeline
    from omnistage.spec.stage import Stage

KEY_VARIABLE = "OPENAI_API_KEY"


class OpenaiSource(Source):
    """A server with OpenAI's API, such as SGLang, NIM, `vllm serve` or a hosted model."""

    base_url: str = Field(pattern=r"^https?://[^\s/@?#]+(/[^\s?#]*)?$", max_length=2048)
    """Such as `http://sglang.models.svc:30000/v1`. It holds no credentials."""
    model: str = Field(min_length=1, max_length=256)
    """The server's name for the model."""
    task: Literal["chat", "transcription", "speech", "embedding"] = "chat"
    """Which of the server's routes to use."""
    api_key_secret_ref: SecretReference | None = None
    """Its API key. The default `key` is `token`. Locally, set OPENAI_API_KEY in the stage's `env`."""

    summary = "Use another server that has OpenAI's API."
    image = "worker-python"

    def create(self, stage: "Stage", context: "EngineContext") -> "Engine":
        from omnistage.engines.openai.engine import OpenaiEngine

        return OpenaiEngine(self, stage)

    @property
    def graph_role(self) -> "Role":
        return self.task

    @property
    def credentials(self) -> dict[str, SecretReference | None]:
        return {KEY_VARIABLE: self.api_key_secret_ref}

    @classmethod
    def faults(cls, pipeline: "OmniPipeline") -> Iterator[Fault]:
        for index, stage in enumerate(pipeline.spec.stages):
            source = cls.of(stage)
            if source and source.task == "chat" and (extra := {"audio", "video"} & {*(stage.accepts or ())}):
                message = f"this engine cannot take {', '.join(sorted(extra))}"
                yield Fault(("spec", "stages", index, "accepts"), message)
            mates = [
                each for each in pipeline.stages if stage.colocate_with in (each.name, each.colocate_with)
            ]
            if stage.colocate_with and cls.of(stage) and sum(bool(cls.of(each)) for each in mates) > 1:
                message = "two `openai` stages cannot share a pod, since they would share its API key"
                yield Fault(("spec", "stages", index, "colocateWith"), message)


SOURCE = OpenaiSource
