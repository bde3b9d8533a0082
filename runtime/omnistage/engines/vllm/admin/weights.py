"""An engine's weights: asleep or awake, and which checkpoint they come from."""

import asyncio
from argparse import Namespace
from pathlib import Path
from typing import Any

from vllm.engine.protocol import EngineClient
from vllm.platforms import current_platform

from omnistage.engine import RequestError
from omnistage.engines.vllm.adapters import Adapters
from omnistage.engines.vllm.admin.checkpoints import check_fit, fetch_checkpoint
from omnistage.engines.vllm.admin.ranks import call_ranks

FREE_SECONDS = 10
_WEIGHTLESS_DRAFTS = ("ngram", "ngram_gpu", "suffix")


class Weights:
    def __init__(self, client: EngineClient, flags: Namespace, adapters: Adapters) -> None:
        self._client, self._flags, self._adapters = client, flags, adapters
        self.name: str = flags.model
        self.sleep_level = 0
        self._folder: Path | None = None
        self._stale = False

    async def sleep(self, level: Any) -> None:
        if type(level) is not int or level not in (1, 2):
            raise RequestError("level is 1 (keep the weights in host memory) or 2 (drop them)", param="level")
        if not current_platform.is_cpu() and not self._client.model_config.enable_sleep_mode:
            raise RequestError("this stage cannot sleep: it lacks the flag `enable-sleep-mode`")
        speculation = self._client.vllm_config.speculative_config
        if level == 2 and speculation and speculation.method not in _WEIGHTLESS_DRAFTS:
            raise RequestError(
                "level 2 would drop the draft model of `speculative-config`, which vLLM cannot load again: "
                "use level 1",
                param="level",
            )
        if not self.sleep_level:
            await self._forget_prompts()
            await self._client.sleep(level)
            self.sleep_level = level
            self._stale |= level == 2

    async def wake(self) -> None:
        if self.sleep_level:
            await self._client.wake_up()
            self.sleep_level = 0
        if self._stale:  # also when it is called again, after a load that failed
            await self._load()

    async def update(self, path: Any) -> None:
        """Asleep, it only checks them. They are loaded on waking."""
        if not isinstance(path, str) or not path:
            raise RequestError("path is a checkpoint's folder or a Hugging Face name", param="path")
        folder = await asyncio.to_thread(fetch_checkpoint, path, self._flags)
        await asyncio.to_thread(check_fit, folder, self._flags)
        await self._check_other_nodes(path, folder)
        self.name, self._folder, self._stale = path, folder, True
        if not self.sleep_level:
            await self._load()

    async def _check_other_nodes(self, path: str, folder: Path) -> None:
        """Before any rank loads it, or the model would be part old and part new."""
        parallel = self._client.vllm_config.parallel_config
        if parallel.nnodes == 1 and not parallel.use_ray:
            return
        revision = None if await asyncio.to_thread(Path(path).is_dir) else folder.name
        for answer in await call_ranks(self._client, "find_checkpoint", path, str(folder), revision):
            if "error" in answer:
                raise RequestError(
                    f"rank {answer['rank']} cannot read {path!r} ({answer['error']}): "
                    "put it on a volume that every node mounts",
                    param="path",
                )

    async def _load(self) -> None:
        path = str(self._folder) if self._folder else None
        for answer in await call_ranks(self._client, "load_checkpoint", path=path):
            if "error" in answer:
                raise RuntimeError(f"rank {answer['rank']} could not load {self.name}: {answer['error']}")
        await self._adapters.load(self._client)
        self._stale = False
        await self._forget_prompts()

    async def _forget_prompts(self) -> None:
        # The blocks of a request that has just ended are free once its ranks have said so.
        async with asyncio.timeout(FREE_SECONDS):
            while not await self._client.reset_prefix_cache():  # noqa: ASYNC110  (vLLM has no event for it)
                await asyncio.sleep(0.1)
        await self._client.reset_mm_cache()
        await self._client.reset_encoder_cache()
