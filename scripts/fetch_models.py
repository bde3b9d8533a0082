"""Download a pipeline's models, by default the voice example's, so that it can run with HF_HUB_OFFLINE=1."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import httpx
import yaml
from huggingface_hub import snapshot_download

from omnistage.engines.model_cache import share_safely
from omnistage.engines.piper.voices import VoiceError, find_voice
from omnistage.engines.vllm.descriptor import VllmSource
from omnistage.engines.vllm.faults import SetupError, one_line
from omnistage.engines.vllm.hub import find_model

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
_WANTED = ["*.json", "*.txt", "*.jinja", "*.model", "*.safetensors"]
"""Repositories also hold the same weights for other frameworks, several times the size."""


def read_pipeline(file: Path, chat_model: str | None = None) -> dict[str, Any]:
    """With this model, a hub name or a folder, in place of its language model."""
    pipeline: dict[str, Any] = yaml.safe_load(file.read_bytes())
    for stage in filter(_chats, pipeline["spec"]["stages"]):
        if chat_model:
            stage["vllm"]["model"] = os.path.abspath(chat_model) if os.path.isdir(chat_model) else chat_model
    return pipeline


def fetch(pipeline: dict[str, Any]) -> None:
    """Exits with one line if a model cannot be had. The language model is the likeliest, so it is first."""
    share_safely()
    for stage in sorted(pipeline["spec"]["stages"], key=_chats, reverse=True):
        try:
            if "vllm" in stage:
                _fetch_model(stage["vllm"]["model"])
            elif "piper" in stage:
                find_voice(stage["piper"]["voice"])
        except (SetupError, VoiceError) as error:
            way_out = "name it in the stage" + (
                ", or run `make demo CHAT_MODEL=...`" if _chats(stage) else ""
            )
            sys.exit(f"Stage {stage['name']!r}: {error}. For another model, or a folder, {way_out}.")


def _chats(stage: dict[str, Any]) -> bool:
    return "vllm" in stage and stage["vllm"].get("task", "chat") == "chat"


def _fetch_model(model: str) -> None:
    find_model(VllmSource(model=model))
    if os.path.isdir(model):
        return
    try:
        snapshot_download(model, allow_patterns=_WANTED, ignore_patterns=["*/*"])
        snapshot_download(model, allow_patterns="[0-9]_*/*")  # an embedding model's pooling
    except (httpx.HTTPError, OSError) as error:
        raise SetupError(f"cannot download the model {model!r}: {one_line(error)}") from None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=[EXAMPLES / "voice.yaml"])
    parser.add_argument("--chat-model", help="A hub name or a folder, in place of the file's language model.")
    given = parser.parse_args()
    for path in given.files:
        fetch(read_pipeline(path, given.chat_model))
