"""Speaks each sentence as soon as it is whole."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import TYPE_CHECKING

from omnistage.chunks import Audio, Text
from omnistage.engine import Engine, Request, RequestError, rpc
from omnistage.engines.piper.descriptor import PiperSource
from omnistage.engines.piper.scheduler import Scheduler, Sentence
from omnistage.engines.piper.settings import OPENAI_VOICES, Delivery, read_delivery
from omnistage.engines.piper.voices import find_voice
from omnistage.playback import Playback
from omnistage.sentences import sentences_in
from omnistage.spec.base import REQUEST

if TYPE_CHECKING:
    from omnistage.engines.piper.synthesis import Synthesizer

logger = logging.getLogger(__name__)

THREADS_PER_SENTENCE = 2
MOST_SENTENCES_AT_ONCE = 4
MOST_LISTENERS = 32
_HEADROOM = 0.6
"""A replica takes this share of the listeners that it could just keep up with. The rest wait."""
_MEMORY = 0.9


class PiperEngine(Engine):
    deterministic = True
    """The samples are random, but the same text always gives the same sentences, one chunk each."""
    reads_aloud = True

    _synthesizer: "Synthesizer"

    def __init__(self, source: PiperSource) -> None:
        self._voice = source.voice
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._threads = min(cores, THREADS_PER_SENTENCE)
        self._at_once = min(cores // self._threads, MOST_SENTENCES_AT_ONCE)
        self._pool = ThreadPoolExecutor(self._at_once, "piper")
        self._scheduler = Scheduler(self._at_once)
        # Sums over the latest sentences, of which older ones count for less.
        self._computed = self._spoken = self._characters = 0.0

    async def setup(self) -> None:
        self._synthesizer = await asyncio.wrap_future(self._pool.submit(self._load))
        await asyncio.wrap_future(self._pool.submit(self._synthesizer.speak, "Hello.", Delivery()))
        await self._speak(
            "This sentence shows how fast the voice is on this machine.", Delivery(), Playback()
        )
        self.activity = ""

    async def generate(self, request: Request) -> AsyncIterator[Audio]:
        delivery = read_delivery(request.params, self._synthesizer.name, self._synthesizer.speakers)
        playback = Playback()
        async for sentence in self._readable(sentences_in(self._checked(request))):
            yield await self._speak(sentence, delivery, playback)

    @rpc
    async def voices(self) -> list[str]:
        return [self._synthesizer.name, *self._synthesizer.speakers, *OPENAI_VOICES]

    async def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    async def _checked(self, request: Request) -> AsyncIterator[Text]:
        async for chunk in request.input:
            if isinstance(chunk, Text):
                if chunk.source == REQUEST and (
                    found := self._synthesizer.scripts.foreign.search(chunk.text)
                ):
                    raise self._cannot_read(found[0])
                yield chunk

    async def _readable(self, sentences: AsyncIterator[str]) -> AsyncIterator[str]:
        """A model's answer may quote another script. That is passed over, unless it is all there is."""
        foreign, skipped, spoke = self._synthesizer.scripts.foreign, "", False
        async for sentence in sentences:
            if found := foreign.search(sentence):
                skipped, sentence = skipped or found[0], foreign.sub(" ", sentence)
            if any(map(str.isalnum, sentence)):
                spoke = True
                yield sentence
        if skipped and not spoke:
            raise self._cannot_read(skipped)
        if skipped:
            logger.warning("left out words in a script that %s cannot read", self._synthesizer.name)

    def _cannot_read(self, text: str) -> RequestError:
        name, language = self._synthesizer.name, self._synthesizer.scripts.language
        message = f"the voice {name} speaks {language}, and cannot read {text[:20]!r}"
        return RequestError(message, param="input", code="unsupported_script")

    def _load(self) -> "Synthesizer":
        self.activity = f"fetching {self._voice}"
        model, config = find_voice(self._voice)
        self.activity = f"loading {self._voice}"
        # Read at import. Without it ONNX Runtime keeps a device id and reports its use to Microsoft.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        from omnistage.engines.piper.synthesis import Synthesizer

        return Synthesizer(model, config, self._threads)

    async def _speak(self, sentence: str, delivery: Delivery, playback: Playback) -> Audio:
        cost = len(sentence) / delivery.speed * self._computed / (self._characters or 1)
        async with self._scheduler.take(Sentence(cost, playback.dry_at)):
            started = monotonic()
            audio = await asyncio.wrap_future(self._pool.submit(self._synthesizer.speak, sentence, delivery))
        playback.add(audio.seconds, now := monotonic())
        self._computed = _MEMORY * self._computed + now - started
        self._spoken = _MEMORY * self._spoken + audio.seconds
        self._characters = _MEMORY * self._characters + len(sentence) / delivery.speed
        listeners = _HEADROOM * self._at_once * self._spoken / self._computed
        self.max_concurrency = max(1, min(int(listeners), MOST_LISTENERS))
        return audio
