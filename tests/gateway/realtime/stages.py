"""A voice pipeline with no model. What the user types, and a stage's params, say how it behaves."""

import asyncio
import json
import time
from pathlib import Path

import numpy as np

from omnistage import Audio, Data, Engine, Image, Reasoning, RequestError, Text, ToolCall, Usage, rpc

RATE = 24_000
WORD_SECONDS = 0.4
STORY = [f"word{number % 10} " for number in range(50)]


def note(request, event):
    if folder := request.params.get("notes"):
        Path(folder, event).touch()


def note_start(request):
    if file := request.params.get("starts"):
        with Path(file).open("a") as lines:
            print(request.id, file=lines)


async def opened(request):
    while (gate := request.params.get("gate")) and not Path(gate).exists():
        await asyncio.sleep(0.01)


class ListenLive(Engine):
    live_input = True

    async def generate(self, request):
        samples = 0
        async for audio in request.input:
            if not samples:
                yield Text("so far ")
            samples += len(audio.samples)
        yield Text(str(samples))


class Listen(Engine):
    async def generate(self, request):
        note_start(request)
        async for audio in request.input:
            if request.params.get("language") == "xx":
                raise RequestError("no such language", param="language")
            if request.params.get("language") != "mute":
                yield Text("heard ")
                yield Text(f"{audio.seconds:.1f} s at {audio.sample_rate}")


class Think(Engine):
    async def generate(self, request):
        note_start(request)
        chunks = [chunk async for chunk in request.input]
        said = " ".join(chunk.text if isinstance(chunk, Text) else f"<{chunk.kind}>" for chunk in chunks)
        command = said.split()[-1] if said else ""
        if len(request.messages) > request.params.get("context", 1000):
            raise RequestError("the prompt is too long", code="context_length_exceeded")
        await opened(request)
        if command == "show" or request.params.get("show"):
            yield Text(json.dumps({"input": said, "messages": request.messages, "params": request.params}))
        elif command == "call" and request.messages[-1]["role"] != "tool":
            yield Reasoning("hm")
            yield ToolCall("weather", '{"city":', "call_1")
            yield ToolCall(arguments='"Oslo"}')
        elif command == "break":
            yield Text("so far ")
            raise RequestError("<b>oops</b>")
        elif command in ("story", "endless"):
            try:
                for word in STORY:
                    yield Text(word)
                if command == "endless":
                    await asyncio.Event().wait()
            finally:
                note(request, "think stopped")
        else:
            time.sleep(request.params.get("seconds", 0))
            yield Text("You said: ")
            yield Text(said)
        request.finish("length" if "max_tokens" in request.params else "stop", Usage(7, 3, 2))


class ThinkEarly(Think):
    speculative = True


class Speak(Engine):
    async def generate(self, request):
        note_start(request)
        tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(RATE * WORD_SECONDS)) / RATE)
        try:
            async for _ in request.input:
                yield Audio(tone, RATE)
        finally:
            note(request, "speak stopped")


class Label(Engine):
    async def generate(self, request):
        said = "".join([c.text if isinstance(c, Text) else f"<{c.kind}>" async for c in request.input])
        if said != "nothing":
            yield Data({"said": said})

    @rpc
    def model_info(self):
        return {"supports_vision": False}


class Paint(Engine):
    async def generate(self, request):
        yield Image(np.full((48, 64, 3), 128, np.uint8))
