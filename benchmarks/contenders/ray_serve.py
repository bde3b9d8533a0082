"""Three Ray Serve deployments streaming through handles, throughput-optimized and with no access log."""

import json
import os
from collections.abc import AsyncIterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import uvloop

from benchmarks import load
from benchmarks.chat_stream import new_session, texts


class Source:
    async def stream(self, order: str) -> AsyncIterator[str]:
        async for text in load.source(order):
            yield text


class Relay:
    def __init__(self, upstream: Any) -> None:
        self._upstream = upstream.options(stream=True, method_name="stream")

    async def stream(self, order: str) -> AsyncIterator[str]:
        async for text in self._upstream.remote(order):
            yield text

    async def __call__(self, request: Any) -> Any:
        from starlette.responses import StreamingResponse

        order = (await request.json())["messages"][0]["content"]
        events = (
            f"data: {json.dumps({'choices': [{'delta': {'content': text}}]})}\n\n"
            async for text in self.stream(order)
        )
        return StreamingResponse(events, media_type="text/event-stream")


async def measure(handle: Any) -> None:
    await load.measure(handle.options(stream=True, method_name="stream").remote)
    async with new_session() as session:
        await load.measure(partial(texts, session, "http://127.0.0.1:8000"), "http_")


def main(folder: str) -> None:
    os.environ.update(HOME=folder, RAY_TMPDIR=folder)  # for its token and its logs
    os.environ.update(
        RAY_SERVE_THROUGHPUT_OPTIMIZED="1", RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
    )
    import ray
    from ray import serve

    ray.init(include_dashboard=False, log_to_driver=False, object_store_memory=200 << 20)
    deployment = serve.deployment(
        max_ongoing_requests=2000,
        ray_actor_options={"num_cpus": 0},
        logging_config={"enable_access_log": False},
    )
    app = deployment(Source).bind()
    for name in ("second", "third"):
        app = deployment(Relay).options(name=name).bind(app)
    try:
        uvloop.run(measure(serve.run(app)))
    finally:
        ray.shutdown()


if __name__ == "__main__":
    with TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        main(temporary)
