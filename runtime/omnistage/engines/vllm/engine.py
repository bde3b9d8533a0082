"""The life of a vLLM engine: started off the loop, watched, and ended with its subprocesses."""

import asyncio
import gc
import multiprocessing
import threading
import time
from argparse import Namespace
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import aclosing, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from omnistage.chunks import Chunk
from omnistage.engine import Engine, Request, RequestError, rpc
from omnistage.engines.context import Node
from omnistage.engines.vllm.admin.ranks import Ranks
from omnistage.engines.vllm.chat.resume import is_restorable
from omnistage.engines.vllm.descriptor import VllmSource
from omnistage.engines.vllm.disaggregation.connectors import uses_nixl
from omnistage.engines.vllm.disaggregation.ipc import IpcServer
from omnistage.engines.vllm.disaggregation.nixl import prepare_nixl
from omnistage.engines.vllm.environment import freeze_heap, prepare_cpu, prepare_process
from omnistage.engines.vllm.faults import SetupError, one_line
from omnistage.engines.vllm.nodes.executor import NodeExecutor, prepare_node
from omnistage.engines.vllm.pil_processors import allow_pil_processors
from omnistage.engines.vllm.versions import check_version
from omnistage.transport.addresses import join_address

if TYPE_CHECKING:
    from vllm.engine.protocol import EngineClient

    from omnistage.engines.vllm.adapters import Adapters
    from omnistage.engines.vllm.loaded import Loaded

STOP_SECONDS = 5
Result = TypeVar("Result")


async def off_loop(load: Callable[[], Result]) -> Result:
    loaded: Future[Result] = Future()
    loaded.set_running_or_notify_cancel()

    def run() -> None:
        try:
            loaded.set_result(load())
        except BaseException as error:
            loaded.set_exception(error if isinstance(error, Exception) else SetupError(repr(error)))

    # Not the loop's executor, whose threads hold up the process's exit until a download is done.
    threading.Thread(target=run, name="vllm-load", daemon=True).start()
    return await asyncio.wrap_future(loaded)


class VllmEngine(Engine):
    client: "EngineClient | None" = None
    _loaded: "Loaded | None" = None
    _ipc: IpcServer | None = None
    _ranks: Ranks

    def __init__(self, source: VllmSource, node: Node | None = None) -> None:
        self._source, self._node = source, node
        self._executor = NodeExecutor(node) if node else None
        self._ipc_address = join_address(node.leader, node.ports.connectors) if node else None
        self._closed = threading.Event()
        self._spawning = threading.Lock()

    async def setup(self) -> None:
        self._ipc = IpcServer(self._ipc_address) if self._source.role else None
        self._loaded = await off_loop(self._load)
        self.activity = f"warming up {self._source.model}"
        assert self.client
        config = self.client.vllm_config
        if config.parallel_config.pipeline_parallel_size > 1 and config.device_config.device_type == "cpu":
            await self.client.collective_rpc("allocate_intermediate_tensors")
        await self._loaded.adapters.load(self.client)
        await self._loaded.task.warm_up()
        freeze_heap()
        self.activity = ""

    async def generate(self, request: Request) -> AsyncIterator[Chunk]:
        async with aclosing(self._running().task.generate(request)) as chunks:
            async for chunk in chunks:
                yield chunk

    def can_resume(self, request: Request) -> bool:
        answers = self._source.task == "chat" and self._source.role in (None, "decode")
        return answers and is_restorable(request.params)

    @rpc
    async def collective_rpc(self, method: Any, args: Any = (), kwargs: Any = None) -> list[dict[str, Any]]:
        """Call an allowed method on every rank. Each gives its `rank`, and a `result` or an `error`."""
        return await self._ranks.call_allowed(self.client, method, args, {} if kwargs is None else kwargs)

    @rpc
    async def sleep(self, level: Any = 1) -> None:
        """Free the GPU's memory. Level 1 keeps the weights in host memory, and level 2 drops them."""
        await self._running().weights.sleep(level)

    @rpc
    async def wake(self) -> None:
        await self._running().weights.wake()

    @rpc
    async def update_weights(self, path: Any) -> None:
        """Load a checkpoint of the same architecture, from a folder or from the hub."""
        await self._running().weights.update(path)

    @rpc
    async def reset_prefix_cache(self) -> bool:
        """False, and nothing is dropped, while a request holds blocks."""
        return bool(self.client and await self.client.reset_prefix_cache())

    @rpc
    async def model_info(self) -> dict[str, Any]:
        from omnistage.engines.vllm.admin.info import describe

        weights = self._running().weights
        return describe(self.client, self._source.model) | {"weights": weights.name}

    @rpc
    async def tokenize(
        self,
        prompt: Any = None,
        messages: Any = None,
        add_special_tokens: Any = None,
        return_token_strs: Any = False,
        **settings: Any,
    ) -> dict[str, Any]:
        loaded = self._running()
        if messages is None:
            ids = (
                await loaded.tokenizer.encode(str(prompt), add_special_tokens is not False) if prompt else []
            )
        elif loaded.prompts:
            ids = await loaded.prompts.tokens_of(messages, settings, bool(add_special_tokens))
        else:
            raise RequestError("this model does not chat: send a `prompt`", param="messages")
        return loaded.tokenizer.describe(ids, bool(return_token_strs))

    @rpc
    async def detokenize(self, tokens: Any) -> dict[str, str]:
        return {"prompt": self._running().tokenizer.decode(tokens)}

    async def check_health(self) -> None:
        if self.client is not None and self.client.errored:
            raise RuntimeError(f"vLLM's engine for {self._source.model} has died; its log says why")
        if self._executor:
            self._executor.check_health()

    async def close(self) -> None:
        self._closed.set()
        # Or it takes the end of the engine's process for a crash, and logs one.
        if handler := getattr(self.client, "output_handler", None):
            handler.cancel()
        ipc, self._ipc = self._ipc, None
        if ipc:
            ipc.close()
        await asyncio.to_thread(self._stop)

    def _running(self) -> "Loaded":
        if self._loaded is None:
            raise RuntimeError("the engine is not running")
        return self._loaded

    def _load(self) -> "Loaded":
        with self._starting() as (flags, adapters):
            from omnistage.engines.vllm.loaded import assemble

            client = self._start(*self._configure(flags))
            self.max_concurrency = client.vllm_config.scheduler_config.max_num_seqs
            return assemble(self._source, client, flags, adapters, self._ipc)

    @contextmanager
    def _starting(self) -> Iterator[tuple[Namespace, "Adapters"]]:
        """Imports vLLM and reads the flags. What fails inside becomes a `SetupError`."""
        model = self._source.model
        if self._node:
            prepare_node(self._node)
        if uses_nixl(self._source.args):
            prepare_nixl()
        prepare_process()
        self.activity = f"looking for {model}"
        from omnistage.engines.model_cache import share_safely
        from omnistage.engines.vllm.hub import find_model

        share_safely()
        find_model(self._source)
        if self._source.task == "transcription":
            from omnistage.engines.vllm.transcription.voice_activity import load_detector

            load_detector()
        self.activity = "importing vLLM"
        import vllm

        unsupported = check_version(vllm.__version__)
        allow_pil_processors()
        try:
            from omnistage.engines.vllm.adapters import Adapters
            from omnistage.engines.vllm.flags import parse_flags

            adapters = Adapters(self._source.adapters, flags := parse_flags(self._source))
            adapters.set_flags(flags, self._source.args)
            yield flags, adapters
        except SetupError:
            raise
        except Exception as error:
            note = f" ({unsupported})" if unsupported else ""
            raise SetupError(f"vLLM cannot start {model!r}: {one_line(error)}{note}") from error

    def _configure(self, flags: Namespace) -> tuple[Any, Any]:
        """The engine's arguments and its configuration. A node's part of the executor is then under way."""
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.platforms import current_platform
        from vllm.usage.usage_lib import UsageContext

        from omnistage.engines.vllm.disaggregation.transfer_config import (
            add_connectors,
            refuse_recurrent_layers,
        )

        model = self._source.model
        if current_platform.is_cpu():
            ranks = flags.tensor_parallel_size * flags.pipeline_parallel_size * flags.data_parallel_size
            prepare_cpu(ranks // self._node.count if self._node else ranks, eager=flags.enforce_eager)
            flags.enable_sleep_mode = False  # vLLM refuses it here, where it sleeps without
        if self._source.task == "embedding" and flags.runner == "auto":
            flags.runner = "pooling"
        self.activity = f"reading the configuration of {model}"
        if self._executor:
            vars(flags).update(self._executor.arguments(flags.distributed_executor_backend))
        arguments = AsyncEngineArgs.from_cli_args(flags)
        self._ranks = Ranks(arguments)
        if self._source.role:
            path = self._ipc.path if self._ipc else str(self._ipc_address)  # a follower has its leader's
            add_connectors(arguments, self._source.role, path)
        is_follower = bool(self._node and self._node.rank)
        config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER, headless=is_follower)
        refuse_recurrent_layers(config)
        listens = config.model_config._model_info.supports_transcription
        if self._source.task == "transcription" and not listens:
            raise SetupError(f"{model!r} cannot transcribe: name a speech model, or remove `vllm.task`")
        if self._source.task == "chat" and config.model_config._model_info.supports_transcription_only:
            raise SetupError(f"{model!r} cannot chat: set `vllm.task: transcription`")
        if self._source.task == "chat" and config.model_config.runner_type == "pooling":
            raise SetupError(f"{model!r} cannot chat: set `vllm.task: embedding`")
        if self._source.role == "encode" and not config.model_config.is_multimodal_model:
            raise SetupError(f"{model!r} cannot see pictures: it has no use for a stage with `role: encode`")
        self.activity = f"loading {model}"
        if self._executor:
            self._executor.start(config)
        return arguments, config

    def _start(self, arguments: Any, config: Any) -> "EngineClient":
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        with self._spawning:
            if self._closed.is_set():
                raise SetupError("the engine was closed while it loaded")
            self.client = AsyncLLM.from_vllm_config(
                config,
                usage_context=UsageContext.OPENAI_API_SERVER,
                enable_log_requests=arguments.enable_log_requests,
                aggregate_engine_logging=arguments.aggregate_engine_logging,
                disable_log_stats=arguments.disable_log_stats,
            )
        return self.client

    def _stop(self) -> None:
        # A start under way cannot be cancelled, but it fails as soon as its engine process is gone.
        deadline = time.monotonic() + STOP_SECONDS
        while not (settled := self._spawning.acquire(timeout=0.1)) and time.monotonic() < deadline:
            for process in multiprocessing.active_children():
                if process.name.startswith("EngineCore"):
                    process.kill()
        if settled:
            self._spawning.release()
        # Let go of it now: its finalizer fails if it runs as late as the interpreter's exit.
        client, self.client, self._loaded = self.client, None, None
        if client is not None:
            client.shutdown(timeout=STOP_SECONDS)
            del client
            gc.unfreeze()
            gc.collect()
        if self._executor:
            self._executor.close()
