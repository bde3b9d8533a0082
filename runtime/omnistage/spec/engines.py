"""The fields of each engine."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from omnistage.spec.base import Model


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


class VllmSource(Model):
    """A model served by vLLM."""

    model: str = Field(min_length=1, max_length=1024)
    """A Hugging Face model name, or the path of a folder."""
    task: Literal["chat", "transcription"] = "chat"
    """`chat` answers a conversation. `transcription` turns speech into text."""
    role: Literal["prefill", "decode", "encode"] | None = None
    """Do one part of a chat model's work. A `decode` stage reads the `prefill` or `encode` stage."""
    args: Flags = Field(default_factory=dict)
    """Engine flags of `vllm serve`, such as `max-model-len: 2048`. `_` and `-` are the same."""

    @model_validator(mode="after")
    def _only_chat_is_split(self) -> Self:
        if self.role and self.task != "chat":
            raise ValueError(f"only a chat model's work can be split; remove `role: {self.role}` or `task`")
        return self


class PiperSource(Model):
    """A Piper voice, which speaks text a sentence at a time."""

    voice: str = Field(min_length=1, max_length=1024)
    """A voice of rhasspy/piper-voices, such as `en_US-ljspeech-medium`, or the path of an .onnx file."""


class LocalReference(Model):
    """An object in the pipeline's namespace."""

    name: str = Field(min_length=1, max_length=253)
    """The object's name."""


class PythonSource(Model):
    """An `omnistage.Engine` of your own."""

    class_: str = Field(alias="class", pattern=r"^[A-Za-z_][\w.]*:[A-Za-z_][\w.]*$", max_length=512)
    """`module:Class`. Imported from the file's folder locally; from the image or ConfigMap in a cluster."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the class."""
    config_map_ref: LocalReference | None = None
    """A ConfigMap of Python files to import from. Editing it rolls the stage."""
