"""Control calls on every rank of an engine."""

import asyncio
import inspect
import json
import os
import socket
from pkgutil import resolve_name
from typing import Any

from omnistage.engine import RequestError
from omnistage.engines.vllm.faults import SetupError, one_line

EXTENSION = "OMNISTAGE_VLLM_EXTENSION"
WORKER = "OMNISTAGE_VLLM_WORKER"

# None of these changes what the model computes: that goes through `update_weights`, `sleep` and `wake`.
ALLOWED = ("check_health", "describe_rank", "get_supported_tasks", "weights_checksum")


class Ranks:
    def __init__(self, arguments: Any, ours: str = f"{__package__}.rank_methods.RankMethods") -> None:
        """Puts our methods on each rank, beside those of the stage's own `worker-extension-cls`."""
        self._allowed = set(ALLOWED)
        if own := arguments.worker_extension_cls:
            try:
                methods = inspect.getmembers(resolve_name(own), inspect.isfunction)
            except (ImportError, AttributeError, ValueError) as error:
                raise SetupError(f"vllm.args: worker-extension-cls: {one_line(error)}") from None
            self._allowed.update(name for name, _ in methods if not name.startswith("_"))
        os.environ |= {EXTENSION: own, WORKER: f"{os.getpid()}@{socket.gethostname()}"}
        arguments.worker_extension_cls = ours

    async def call_allowed(self, client: Any, method: Any, args: Any, kwargs: Any) -> list[dict[str, Any]]:
        if not isinstance(method, str) or method not in self._allowed:
            raise RequestError(
                f"a rank's method is one of {', '.join(sorted(self._allowed))}", param="method"
            )
        if not isinstance(args, list | tuple) or not isinstance(kwargs, dict):
            raise RequestError("`args` is a list, and `kwargs` an object")
        return await call_ranks(client, method, *args, **kwargs)


async def call_ranks(client: Any, method: str, /, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
    """For each rank, its `rank` and a `result` or an `error`."""
    call = client.collective_rpc("answer_call", args=(json.dumps([method, args, kwargs]),))
    # vLLM's reader of all outputs would stumble over the answer to a call that was cancelled.
    return [json.loads(answer) for answer in await asyncio.shield(call)]
