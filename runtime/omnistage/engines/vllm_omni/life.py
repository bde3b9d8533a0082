"""What members and conductors share: a private folder, a load off the loop, and an end with no leftovers."""

import asyncio
import multiprocessing
import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from omnistage.engine import Engine
from omnistage.engines.context import EngineContext
from omnistage.engines.model_cache import share_safely
from omnistage.engines.vllm.descriptor import VllmSource
from omnistage.engines.vllm.environment import freeze_heap, prepare_cpu, prepare_process
from omnistage.engines.vllm.faults import ModelError, SetupError, one_line
from omnistage.engines.vllm.nodes.executor import NodeExecutor, prepare_node
from omnistage.engines.vllm_omni.descriptor import VllmOmniSource
from omnistage.engines.vllm_omni.pin import check_versions, installed_vllm
from omnistage.extras import check_extra
from omnistage.spec.stage import Stage

if TYPE_CHECKING:
    from omnistage.engines.vllm_omni.config.deploy import Deployment

Loaded = TypeVar("Loaded")


class OmniEngine(Engine):
    def __init__(self, stage: Stage, engine_context: EngineContext) -> None:
        source = VllmOmniSource.of(stage)
        assert source
        self.source, self._parallelism = source, engine_context.parallelism
        self.folder = Path(tempfile.mkdtemp(prefix="omnistage-"))
        self.executor = NodeExecutor(engine_context.node) if engine_context.node else None

    async def load(self, stages: Sequence[Stage], start: "Callable[[Deployment], Loaded]") -> Loaded:
        loaded: Future[Loaded] = Future()
        loaded.set_running_or_notify_cancel()

        def run() -> None:
            try:
                loaded.set_result(start(self._deploy(stages)))
            except SetupError as error:
                loaded.set_exception(error)
            except BaseException as error:
                fault = SetupError(f"vLLM-Omni cannot start {self.source.model!r}: {one_line(error)}")
                fault.__cause__ = error
                loaded.set_exception(fault)
            # A diffusion stage's process asks to be ended with the thread that started it.
            threading.Event().wait()

        threading.Thread(target=run, name="omni-load", daemon=True).start()
        result = await asyncio.wrap_future(loaded)
        freeze_heap()
        self.activity = ""
        return result

    async def check_health(self) -> None:
        if self.executor:
            self.executor.check_health()

    async def close(self) -> None:
        if self.executor:
            await asyncio.to_thread(self.executor.close)
        for process in multiprocessing.active_children():
            process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _deploy(self, stages: Sequence[Stage]) -> "Deployment":
        self.activity = f"looking for {self.source.model}"
        if self.executor:
            prepare_node(self.executor.node)
        prepare(self.source.model)
        self.activity = "importing vLLM-Omni"
        from omnistage.engines.vllm_omni.config.deploy import deploy

        self.activity = f"loading {self.source.model}"
        return deploy(self.source, stages, self._parallelism, self.folder)


def prepare(model: str) -> None:
    """Call it before vLLM-Omni is imported. Raises `SetupError` for what can be told in a second."""
    check_extra(VllmOmniSource.extra, *VllmOmniSource.modules)
    check_versions()
    prepare_process()
    share_safely()
    if "cpu" in installed_vllm():  # asked of the package: torch's threads are set before it is imported
        prepare_cpu(1, eager=True)
    if not Path(model).is_dir():
        from omnistage.engines.vllm.hub import find_model

        try:
            find_model(VllmSource(model=model))
        except ModelError as error:
            raise ModelError(str(error).replace("`vllm.model`", "the name")) from None
    elif not any(Path(model).iterdir()):
        raise ModelError(f"the model's folder {model!r} is empty: check the path and the mount")
