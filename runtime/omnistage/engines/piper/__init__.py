"""Speech from Piper, a sentence at a time."""

from omnistage.engine import Engine
from omnistage.engines.piper.engine import PiperEngine
from omnistage.spec.engines import PiperSource


def create(source: PiperSource) -> Engine:
    return PiperEngine(source)
