"""New weights by a new engine.

vLLM's reload in place keeps, in silence, whatever a model copies into its parameters itself or reads from
other files. Most of vLLM-Omni's models do one or the other.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from vllm_omni.entrypoints.omni_base import omni_snapshot_download

from omnistage.engine import RequestError
from omnistage.engines.vllm.faults import one_line
from omnistage.engines.vllm_omni.config.deploy import Deployment, located
from omnistage.engines.vllm_omni.config.topology import topology_of
from omnistage.engines.vllm_omni.stage.stage_engine import StageEngine


def reloads_in_place(deployment: Deployment) -> bool:
    """A test shows that these then give a new engine's answers."""
    return deployment.topology.name.startswith("qwen3_omni_moe")


class Restarts:
    def __init__(self, deployment: Deployment, start: Callable[[Deployment], StageEngine]) -> None:
        self._deployment, self._start = deployment, start
        self._starter = ThreadPoolExecutor(1, "omni-load")  # an engine's processes end with this thread

    async def fetch(self, path: Any) -> Deployment:
        if not isinstance(path, str) or not path:
            raise RequestError("path is a checkpoint's folder or a Hugging Face name", param="path")
        return await asyncio.to_thread(self._fetched, path)

    async def restart(self, engine: StageEngine, new: Deployment) -> tuple[StageEngine, RequestError | None]:
        """With an error, the new engine has the old weights."""
        return await asyncio.wrap_future(self._starter.submit(self._restart, engine, new))

    def _restart(self, engine: StageEngine, new: Deployment) -> tuple[StageEngine, RequestError | None]:
        engine.client.shutdown()
        try:
            started, self._deployment = self._start(new), new
            return started, None
        except Exception as error:  # whose frames hold what it has loaded, until this block is left
            message = f"cannot load {new.model!r}, and the old weights are back: {one_line(error)}"
        return self._start(self._deployment), RequestError(message, param="path")

    def _fetched(self, path: str) -> Deployment:
        old, trust = self._deployment, bool(self._deployment.trust_remote_code)
        try:
            omni_snapshot_download(path)
            new = topology_of(path, None, trust)
            fits = new.parts == old.topology.parts or new.parts == topology_of(old.model, None, trust).parts
        except Exception as error:
            raise RequestError(f"cannot read {path!r}: {one_line(error)}", param="path") from None
        if not fits:
            raise RequestError(f"{path!r} is another kind of model than {old.model!r}", param="path")
        return replace(old, model=located(path, new, {}))
