import os
from functools import partial

import uvloop

from benchmarks import load
from benchmarks.chat_stream import new_session, texts
from benchmarks.direct import ROOT, as_file, direct, relay
from tests.running import up


async def main() -> None:
    async with direct(relay(3)) as pipeline:
        await load.measure(pipeline.stream, crowd=True)
    with as_file(relay(3)) as file, up(file, env=os.environ | {"PYTHONPATH": str(ROOT)}) as running:
        async with new_session() as session:
            await load.measure(partial(texts, session, running.url), "http_")


if __name__ == "__main__":
    uvloop.run(main())
