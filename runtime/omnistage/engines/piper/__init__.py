"""Speech from Piper, a sentence at a time."""

from omnistage.engine import Engine
from omnistage.engines.piper.engine import PiperEngine
from omnistage.extras import check_extra
from omnistage.spec.engines import PiperSource


def create(source: PiperSource) -> Engine:
    check_extra("piper", "piper", "huggingface_hub")
    return PiperEngine(source)
