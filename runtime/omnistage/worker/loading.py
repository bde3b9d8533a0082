"""A stage's engine in this process: made, set up with what earlier pods compiled, and closed."""

import asyncio
import logging
import os
from pathlib import Path

from omnistage.engine import Engine
from omnistage.engines import create_engine
from omnistage.engines.context import EngineContext, Node
from omnistage.spec.configs import COMPILE_CACHE_VARIABLE, WorkerConfig
from omnistage.worker.compile_cache import CompileCache
from omnistage.worker.rpc import invoke
from omnistage.worker.threads import in_thread

logger = logging.getLogger(__name__)
_CLOSE_SECONDS = 10


class Loading:
    def __init__(self, config: WorkerConfig, code: Path | None, node_rank: int = 0) -> None:
        self._config, self._code = config, code
        self._name = config.stage.name + (f".{node_rank}" if node_rank else "")
        self._cache: CompileCache | None = None
        self.engine: Engine | None = None

    @property
    def activity(self) -> str:
        return str(self.engine.activity) if self.engine else ""

    async def set_up(self, node: Node | None) -> Engine:
        config = self._config
        if store := os.environ.get(COMPILE_CACHE_VARIABLE):
            self._cache = CompileCache(Path(store), config.pipeline, self._name)
            await in_thread(self._cache.restore)
        context = EngineContext(self._code, config.members, config.parallelism, node)
        self.engine = create_engine(config.stage, context)
        await invoke(self.engine.setup)
        return self.engine

    async def keep_compiled(self) -> None:
        if self._cache:
            await in_thread(self._cache.save)

    async def close(self) -> None:
        if self.engine:
            try:
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await invoke(self.engine.close)
            except Exception:
                logger.exception("the engine did not close cleanly")
