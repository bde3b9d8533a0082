"""Three endpoints on NVIDIA Dynamo's runtime: file discovery, TCP, and no request log."""

import asyncio
import multiprocessing
import os
from collections.abc import AsyncIterator
from tempfile import TemporaryDirectory
from typing import Any

import uvloop

from benchmarks import load


def _runtime() -> Any:
    from dynamo.runtime import DistributedRuntime

    return DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")


async def _caller(runtime: Any, place: int) -> load.Stream:
    client = await runtime.endpoint(f"relay.s{place}.generate").client()
    await client.wait_for_instances()

    async def stream(order: str) -> AsyncIterator[str]:
        async for text in await client.round_robin(order, annotated=False):
            yield text

    return stream


async def _stage(place: int) -> None:
    runtime = _runtime()
    handler = await _caller(runtime, place - 1) if place else load.source
    await runtime.endpoint(f"relay.s{place}.generate").serve_endpoint(handler)


def stage(place: int) -> None:
    uvloop.run(_stage(place))


async def main() -> None:
    runtime = _runtime()
    await load.measure(await _caller(runtime, 2))


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        os.environ.update(
            DYN_FILE_KV=folder,
            DYN_LOG="error,request_span=off",
            DYN_TCP_RPC_HOST="127.0.0.1",
            DYN_TCP_RESPONSE_STREAM_HOST="lo",
        )
        for place in range(3):
            multiprocessing.Process(target=stage, args=(place,), daemon=True).start()
        uvloop.run(main())
