"""The engines that a stage can name. Only this package imports vLLM or torch."""

from pathlib import Path

from omnistage.engine import Engine
from omnistage.extras import check_engine
from omnistage.spec.stage import Stage


def create_engine(stage: Stage, code: Path | None) -> Engine:
    """`code` is the folder that a `python` stage's class is imported from."""
    check_engine(stage.engine)
    if stage.vllm:
        from omnistage.engines import vllm

        return vllm.create(stage.vllm)
    if stage.piper:
        from omnistage.engines import piper

        return piper.create(stage.piper)
    assert stage.python
    from omnistage.engines import python

    return python.create(stage.python, code)
