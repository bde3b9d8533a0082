"""The life of a vLLM engine: started off the loop, watched, and ended with its subprocesses."""

import asyncio
import gc
import multiprocessing
import threading
import time
from argparse import Namespace
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import Future
from contextlib import aclosing
from typing import TYPE_CHECKING, Protocol

from omnistage.chunks import Chunk
from omnistage.engine import Engine, Request
from omnistage.engines.vllm.environment import prepare_cpu, prepare_process
from omnistage.engines.vllm.faults import SetupError, one_line
from omnistage.spec.engines import VllmSource

if TYPE_CHECKING:
    from vllm.engine.protocol import EngineClient

STOP_SECONDS = 5


class Task(Protocol):
    def generate(self, request: Request) -> AsyncGenerator[Chunk, None]: ...
    async def warm_up(self) -> None: ...


class VllmEngine(Engine):
    client: "EngineClient | None" = None
    _task: Task | None = None

    def __init__(self, source: VllmSource) -> None:
        self._source = source
        self._closed = threading.Event()
        self._spawning = threading.Lock()

    async def setup(self) -> None:
        loaded: Future[Task] = Future()
        loaded.set_running_or_notify_cancel()

        def load() -> None:
            try:
                loaded.set_result(self._load())
            except BaseException as error:
                loaded.set_exception(error if isinstance(error, Exception) else SetupError(repr(error)))

        # Not the loop's executor, whose threads hold up the process's exit until a download is done.
        threading.Thread(target=load, name="vllm-load", daemon=True).start()
        self._task = await asyncio.wrap_future(loaded)
        self.activity = f"warming up {self._source.model}"
        await self._task.warm_up()
        self.activity = ""

    async def generate(self, request: Request) -> AsyncIterator[Chunk]:
        if self._task is None:
            raise RuntimeError("the engine is not running")
        async with aclosing(self._task.generate(request)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def check_health(self) -> None:
        if self.client is not None and self.client.errored:
            raise RuntimeError(f"vLLM's engine for {self._source.model} has died; its log says why")

    async def close(self) -> None:
        self._closed.set()
        # Or it takes the end of the engine's process for a crash, and logs one.
        if handler := getattr(self.client, "output_handler", None):
            handler.cancel()
        await asyncio.to_thread(self._stop)

    def _load(self) -> Task:
        model = self._source.model
        prepare_process()
        self.activity = f"looking for {model}"
        from omnistage.engines.vllm.hub import find_model

        find_model(self._source)
        self.activity = "importing vLLM"
        from omnistage.engines.vllm.flags import parse_flags

        flags = parse_flags(self._source)
        try:
            client = self._start(flags)
        except SetupError:
            raise
        except Exception as error:
            raise SetupError(f"vLLM cannot start {model!r}: {one_line(error)}") from error
        self.max_concurrency = client.vllm_config.scheduler_config.max_num_seqs
        if self._source.task == "transcription":
            from omnistage.engines.vllm.transcription import Transcription

            return Transcription(client)
        from omnistage.engines.vllm.chat import Chat

        return Chat(client, flags)

    def _start(self, flags: Namespace) -> "EngineClient":
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.platforms import current_platform
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        model = self._source.model
        if current_platform.is_cpu():
            ranks = flags.tensor_parallel_size * flags.pipeline_parallel_size * flags.data_parallel_size
            prepare_cpu(ranks, eager=flags.enforce_eager)
        self.activity = f"reading the configuration of {model}"
        arguments = AsyncEngineArgs.from_cli_args(flags)
        config = arguments.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)
        listens = config.model_config._model_info.supports_transcription
        if self._source.task == "transcription" and not listens:
            raise SetupError(f"{model!r} cannot transcribe: name a speech model, or remove `vllm.task`")
        if self._source.task == "chat" and config.model_config._model_info.supports_transcription_only:
            raise SetupError(f"{model!r} cannot chat: set `vllm.task: transcription`")
        self.activity = f"loading {model}"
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
        client, self.client, self._task = self.client, None, None
        if client is not None:
            client.shutdown(timeout=STOP_SECONDS)
            del client
            gc.collect()
