"""Stages that show what they were given. Commands in a request's metadata make them misbehave."""

import asyncio
import json
import os
from pathlib import Path

import numpy as np

from omnistage import Audio, Engine, Reasoning, RequestError, Text, ToolCall, Usage

RATE = 24_000
SAMPLES_A_WORD = 2400


def note(request, event):
    if folder := request.metadata.get("notes"):
        Path(folder, event).touch()


class Listen(Engine):
    async def generate(self, request):
        async for audio in request.input:
            spectrum = np.abs(np.fft.rfft(audio.samples))
            yield Text(f"{round(spectrum.argmax() / audio.seconds, -1):.0f} Hz")
            yield Text(f" for {audio.seconds:.1f} s")


class Think(Engine):
    async def generate(self, request):
        do = request.metadata.get("do")
        chunks = [chunk async for chunk in request.input]
        if do == "refuse":
            raise RequestError("not this one", status=422, param="messages", code="refused")
        if do == "show":
            shown = [getattr(chunk, "text", None) or list(chunk.pixels.shape) for chunk in chunks]
            seen = {"input": shown, "messages": request.messages, "params": request.params, "id": request.id}
            yield Text(json.dumps(seen))
            return
        if do == "call":
            yield Reasoning("hm")
            yield ToolCall("weather", '{"city":', "call_1")
            yield ToolCall(arguments='"Oslo"}')
            return
        words = " ".join(chunk.text for chunk in chunks).split()
        try:
            for word in words:
                yield Text(word + " ")
            if do == "hang":
                await asyncio.Event().wait()
            if do == "break":
                raise KeyError(words[0])
        finally:
            note(request, "think stopped")
        request.finish("length", Usage(7, len(words), 2))


class Speak(Engine):
    max_concurrency = 8

    def generate(self, request):
        note(request, "speak started")
        try:
            for _ in request.input:
                if request.params.get("voice") == "broken":
                    yield Audio(np.zeros(RATE), RATE)
                    raise OSError(os.strerror(5))
                yield Audio(0.5 * np.sin(2 * np.pi * 440 * np.arange(SAMPLES_A_WORD) / RATE), RATE)
        finally:
            note(request, "speak stopped")
