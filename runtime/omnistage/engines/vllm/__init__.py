"""Models served by vLLM. All that omnistage knows of vLLM's internals is in this package."""

from omnistage.engine import Engine
from omnistage.engines.vllm.engine import VllmEngine
from omnistage.spec.engines import VllmSource


def create(source: VllmSource) -> Engine:
    return VllmEngine(source)
