"""A stage that a scenario can hold at a chosen point of a request. Pods get this file as a ConfigMap."""

import asyncio
import json
import socket
import zlib
from pathlib import Path

from omnistage import Engine, Text

GATES = Path("/gates")


def step(stage, before, word):
    """A word depends on all that its stage has said, so one chunk lost or repeated changes all later ones."""
    return f"{zlib.crc32(f'{stage} {before} {word}'.encode()):08x} "


class Gated(Engine):
    """The request is `{"name", "stage", "at"}`: that stage waits before word `at` until NAME.open exists."""

    deterministic = True

    def __init__(self, stage):
        self.stage = stage

    async def generate(self, request):
        order = json.loads(request.metadata["order"])
        with (GATES / f"{order['name']}.{self.stage}").open("a") as runs:
            print(socket.gethostname(), file=runs)
        said = []
        async for word in self._words(request):
            if (self.stage, len(said)) == (order["stage"], order["at"]):
                while not (GATES / f"{order['name']}.open").exists():
                    await asyncio.sleep(0.05)
            said.append(step(self.stage, "".join(said), word))
            yield Text(said[-1])

    async def _words(self, request):
        async for chunk in request.input:
            for word in chunk.text.split():
                yield word
