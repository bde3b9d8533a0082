"""Stages of a vLLM-Omni model, and the conductor that makes one node of them."""

from pydantic import Field

from omnistage.spec.base import Model
from omnistage.spec.engines import Flags

CONDUCTOR = "conductor"


class VllmOmniSource(Model):
    """One stage of a model that vLLM-Omni supports. `omnistage init MODEL` writes them all."""

    model: str = Field(min_length=1, max_length=1024)
    """A Hugging Face model name, or the path of a folder. All stages of a model name the same."""
    stage: str = Field(min_length=1, max_length=128)
    """The stage's name in vLLM-Omni, such as `thinker`."""
    args: Flags = Field(default_factory=dict)
    """Engine settings of this stage, as in vLLM-Omni's deploy files. `_` and `-` are the same."""
