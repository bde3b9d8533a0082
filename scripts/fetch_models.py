"""Download the models that the demo and the tests use, so that both can run with HF_HUB_OFFLINE=1."""

import sys
from pathlib import Path

import yaml
from huggingface_hub import snapshot_download

from omnistage.engines.model_cache import share_safely
from omnistage.engines.piper.voices import find_voice

EXAMPLES = Path(__file__).parent.parent / "examples"


def fetch(pipeline: Path) -> None:
    for stage in yaml.safe_load(pipeline.read_text())["spec"]["stages"]:
        if "vllm" in stage:
            # Repositories also hold the same weights for other frameworks, several times the size.
            wanted = ["*.json", "*.txt", "*.jinja", "*.model", "*.safetensors"]
            print(snapshot_download(stage["vllm"]["model"], allow_patterns=wanted, ignore_patterns=["*/*"]))
        elif "piper" in stage:
            print(find_voice(stage["piper"]["voice"])[0])


if __name__ == "__main__":
    share_safely()
    for path in sys.argv[1:] or [str(EXAMPLES / "voice.yaml"), str(EXAMPLES / "vision.yaml")]:
        fetch(Path(path))
