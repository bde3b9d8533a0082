"""New weights are checked before they are loaded: vLLM cannot undo half a load, and skips what is missing."""

import re
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download, try_to_load_from_cache
from safetensors import SafetensorError, safe_open

from omnistage.engine import RequestError
from omnistage.engines.vllm.faults import one_line

# Whether these are saved depends on the library that did it.
OPTIONAL = re.compile(r"lm_head\.weight$|inv_freq$|position_ids$|\.attn\.(masked_)?bias$")
PREFIX = re.compile(r"^(model|transformer)\.")


def fetch_checkpoint(path: str, flags: Namespace) -> Path:
    if Path(path).is_dir():
        return Path(path).resolve()
    try:
        return download_checkpoint(path, None, flags.hf_token, flags.download_dir)
    except (httpx.HTTPError, OSError, ValueError) as error:
        raise RequestError(
            f"{path!r} is no folder here, and Hugging Face does not give it ({type(error).__name__})",
            param="path",
        ) from None


def download_checkpoint(name: str, revision: str | None, token: str | bool | None, cache: str | None) -> Path:
    """The folder is named after the revision."""
    wanted, nested = ["*.safetensors", "*.json"], ["*/*"]
    return Path(
        snapshot_download(
            name,
            revision=revision,
            token=token,
            cache_dir=cache,
            allow_patterns=wanted,
            ignore_patterns=nested,
        )
    )


def check_fit(folder: Path, flags: Namespace) -> None:
    """Against the checkpoint that the stage started from, where that is in safetensors."""
    try:
        new = _shapes(folder)
    except (SafetensorError, OSError) as error:
        raise RequestError(
            f"the checkpoint in {folder} is damaged: {one_line(error)}", param="path"
        ) from None
    if not new:
        raise RequestError(f"{folder} holds no .safetensors file", param="path")
    old = _first_shapes(flags)
    for name in sorted(old.keys() | new.keys()) if old else ():
        if old.get(name) != new.get(name) and not (OPTIONAL.search(name) and (name in old) != (name in new)):
            raise RequestError(
                f"the checkpoint in {folder} does not fit {flags.model}: {name} is "
                f"{new.get(name, 'missing')} there, and {old.get(name, 'missing')} in the model",
                param="path",
            )


def _first_shapes(flags: Namespace) -> dict[str, list[int]]:
    with suppress(OSError, ValueError):
        if Path(flags.model).is_dir():
            return _shapes(Path(flags.model))
        cached = try_to_load_from_cache(flags.model, "config.json", flags.download_dir, flags.revision)
        if isinstance(cached, str):
            return _shapes(Path(cached).parent)
    return {}


def _shapes(folder: Path) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            names = file.keys()
            shapes |= {PREFIX.sub("", name): file.get_slice(name).get_shape() for name in names}
    return shapes
