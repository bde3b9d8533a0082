"""The optional parts of the distribution."""

from importlib.util import find_spec

_ENGINE_EXTRAS = {
    "vllm": ("vllm", "vllm"),
    "vllmOmni": ("omni", "vllm", "vllm_omni"),
    "piper": ("piper", "piper", "huggingface_hub"),
}
"""For each engine: its extra, then the modules that the extra brings."""


class MissingExtra(Exception):
    pass


def check_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise MissingExtra(
            f"this needs the `{extra}` extra ({', '.join(missing)} is not installed): "
            f"run `pip install '.[{extra}]'` in omnistage's checkout"
        )


def check_engine(engine: str) -> None:
    if engine in _ENGINE_EXTRAS:
        check_extra(*_ENGINE_EXTRAS[engine])
