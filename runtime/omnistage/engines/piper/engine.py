"""Speaks each sentence as soon as it is whole."""

import asyncio
import os
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from omnistage.chunks import Audio, Text
from omnistage.engine import Engine, Request
from omnistage.engines.piper.sentences import Sentences
from omnistage.engines.piper.settings import Delivery, read_delivery
from omnistage.engines.piper.voices import find_voice
from omnistage.spec.engines import PiperSource

if TYPE_CHECKING:
    from omnistage.engines.piper.synthesis import Synthesizer

THREADS_PER_SENTENCE = 2
MOST_SENTENCES_AT_ONCE = 4


class PiperEngine(Engine):
    deterministic = True
    """The samples are random, but the same text always gives the same sentences, one chunk each."""

    _synthesizer: "Synthesizer"

    def __init__(self, source: PiperSource) -> None:
        self._voice = source.voice
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._threads = min(cores, THREADS_PER_SENTENCE)
        # A request queues one sentence at a time, so requests take turns.
        self._pool = ThreadPoolExecutor(min(cores // self._threads, MOST_SENTENCES_AT_ONCE), "piper")

    async def setup(self) -> None:
        self._synthesizer = await asyncio.wrap_future(self._pool.submit(self._load))
        await self._speak("Hello.", Delivery())
        self.activity = ""

    async def generate(self, request: Request) -> AsyncIterator[Audio]:
        delivery = read_delivery(request.params, self._synthesizer.name, self._synthesizer.speakers)
        # One splitter a source: two stages that write at once must not garble each other's sentences.
        splitters: dict[str, Sentences] = {}
        async for chunk in request.input:
            if isinstance(chunk, Text):
                for sentence in splitters.setdefault(chunk.source, Sentences()).feed(chunk.text):
                    yield await self._speak(sentence, delivery)
        for splitter in splitters.values():
            for sentence in splitter.finish():
                yield await self._speak(sentence, delivery)

    async def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _load(self) -> "Synthesizer":
        self.activity = f"fetching {self._voice}"
        model, config = find_voice(self._voice)
        self.activity = f"loading {self._voice}"
        # Read at import. Without it ONNX Runtime keeps a device id and reports its use to Microsoft.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        from omnistage.engines.piper.synthesis import Synthesizer

        return Synthesizer(model, config, self._threads)

    async def _speak(self, sentence: str, delivery: Delivery) -> Audio:
        return await asyncio.wrap_future(self._pool.submit(self._synthesizer.speak, sentence, delivery))
