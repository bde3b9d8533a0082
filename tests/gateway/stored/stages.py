import asyncio
import json
from pathlib import Path

import numpy as np

from omnistage import Audio, Engine, Image, RequestError, Video, rpc


class Speak(Engine):
    """It writes its settings to the file that the text names."""

    @rpc
    async def voices(self):
        return ["own"]

    def generate(self, request):
        Path(next(iter(request.input)).text).write_text(json.dumps(request.params))
        yield Audio(np.zeros(2400), 24_000)


class Film(Engine):
    """One second of an odd size, in the colour of its picture or in red. The prompt says what else to do."""

    async def generate(self, request):
        *pictures, prompt = [chunk async for chunk in request.input]
        verb, _, file = prompt.text.partition(" ")
        if verb == "refuse":
            raise RequestError("not that")
        if verb == "wait":
            try:
                await asyncio.sleep(600)
            finally:
                await asyncio.to_thread(Path(file).touch)
        if verb == "sound":
            yield Audio(np.sin(np.arange(16_000) / 10) / 2, 16_000)
        colour = pictures[0].pixels[0, 0] if pictures else [200, 30, 30]
        for height in (33, 35 if verb == "grow" else 33):
            yield Video(np.full((5, height, 49, 3), colour, np.uint8), 10)


class Invert(Engine):
    async def generate(self, request):
        pictures = [chunk.pixels async for chunk in request.input if isinstance(chunk, Image)]
        yield Image(255 - np.concatenate(pictures))
