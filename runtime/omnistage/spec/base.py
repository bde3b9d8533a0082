"""What every part of the resource has in common."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

GROUP = "omnistage.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "OmniPipeline"
PLURAL = "omnipipelines"

PIPELINE_LABEL = f"{GROUP}/pipeline"
STAGE_LABEL = f"{GROUP}/stage"
REVISION_LABEL = f"{GROUP}/revision"

REQUEST = "request"
GATEWAY = "gateway"
RESERVED_NAMES = (REQUEST, GATEWAY)
MAX_STAGES = 32

NAME_PATTERN = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"
StageName = Annotated[str, Field(pattern=NAME_PATTERN, max_length=63)]
Kind = Literal["text", "audio", "image", "video", "tensors", "toolCall", "reasoning", "data"]
KINDS: frozenset[Kind] = frozenset(get_args(Kind))
MEDIA_KINDS = {"input_audio": "audio", "audio_url": "audio", "image_url": "image", "video_url": "video"}
"""The kind of chunk that each type of a message's part becomes."""
Output = Literal["text", "audio", "image", "video", "transcript", "embedding", "data", "none"]
CHAT_OUTPUTS: tuple[Literal["text", "audio", "image"], ...] = ("text", "audio", "image")
SINK_OUTPUTS = ("data", "none")
"""Several stages may have one of these. No request asks for them: they run for each that reaches them."""
Routing = Literal["prefix", "leastLoaded"]
HELPER_ROLES = ("prefill", "encode")


def stage_of(run: str) -> str:
    """A stage's second call for one request is known as `name#2`."""
    return run.partition("#")[0]


class Model(BaseModel):
    """As strict as the API server: camelCase only, no unknown field, no "2" for 2."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        extra="forbid",
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    def manifest(self) -> dict[str, Any]:
        """The fields that were set, as they are spelt in YAML."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)
