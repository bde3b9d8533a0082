"""What a stage of your own is written against."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from omnistage.version import __version__

if TYPE_CHECKING:
    from omnistage.chunks import Audio, Chunk, Data, Image, Reasoning, Tensors, Text, ToolCall, Video
    from omnistage.engine import Call, Engine, Input, Request, RequestError, StageError, Usage, rpc

__all__ = [
    "Audio",
    "Call",
    "Chunk",
    "Data",
    "Engine",
    "Image",
    "Input",
    "Reasoning",
    "Request",
    "RequestError",
    "StageError",
    "Tensors",
    "Text",
    "ToolCall",
    "Usage",
    "Video",
    "__version__",
    "rpc",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the operator and `omnistage validate` never load NumPy.
    if name == "testing":
        return import_module("omnistage.testing")
    if name not in __all__:
        raise AttributeError(f"module 'omnistage' has no attribute {name!r}")
    chunks = import_module("omnistage.chunks")
    return getattr(chunks if hasattr(chunks, name) else import_module("omnistage.engine"), name)
