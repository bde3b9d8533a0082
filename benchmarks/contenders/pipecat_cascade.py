"""Pipecat's own speech → LLM → speech pipeline over a gateway's HTTP routes, in an environment of its own."""

import asyncio
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from time import monotonic
from typing import Any

from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.audio.vad.vad_analyzer import VAD_STOP_SECS
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.stt import OpenAISTTService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.tests.utils import SleepFrame, run_test
from pipecat.turns.user_stop import SpeechTimeoutUserTurnStopStrategy
from pipecat.turns.user_turn_strategies import UserTurnStrategies

URL, SILENCE, TOKENS, *FILES = sys.argv[1:]
RATE, PIECE, PIECE_SECONDS = 16_000, 640, 0.02
turns: list[dict[str, Any]] = []


class Notes(FrameProcessor):  # type: ignore[misc]
    async def process_frame(self, frame: Any, direction: Any) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.TranscriptionFrame):
            turns[-1]["heard"] += f" {frame.text}"
        elif isinstance(frame, frames.TTSAudioRawFrame) and "ended" in turns[-1]:
            turns[-1].setdefault("pause", monotonic() - turns[-1]["ended"])
        elif isinstance(frame, frames.LLMFullResponseEndFrame) and "pause" in turns[-1]:
            turns[-1]["done"] = True
        await self.push_frame(frame, direction)


def microphone() -> Iterator[Any]:
    due = monotonic()

    def played(pcm: bytes) -> Iterator[Any]:
        nonlocal due
        for start in range(0, len(pcm), PIECE):
            due += PIECE_SECONDS
            yield SleepFrame(max(0, due - monotonic()))
            yield frames.InputAudioRawFrame(pcm[start : start + PIECE], RATE, 1)

    for file in FILES:
        turn: dict[str, Any] = {"heard": ""}
        turns.append(turn)
        yield from played(bytes(2 * RATE) + Path(file).read_bytes())
        turn["ended"] = ended = monotonic()
        while "done" not in turn and monotonic() < ended + 120:
            yield from played(bytes(PIECE))


def service(kind: Any, **settings: Any) -> Any:
    return kind(base_url=URL, api_key="none", settings=kind.Settings(model="voice", **settings))


async def main() -> None:
    # It transcribes from its VAD's stop, while it waits out the rest of the silence.
    stop = SpeechTimeoutUserTurnStopStrategy(user_speech_timeout=float(SILENCE) - VAD_STOP_SECS)
    rules = LLMUserAggregatorParams(
        vad_analyzer=SileroVADAnalyzer(), user_turn_strategies=UserTurnStrategies(stop=[stop])
    )
    user, assistant = LLMContextAggregatorPair(LLMContext([]), user_params=rules)
    think = service(OpenAILLMService, temperature=0, max_completion_tokens=int(TOKENS))
    stages = [service(OpenAISTTService), Notes(), user, think, service(OpenAITTSService), Notes(), assistant]
    params = PipelineParams(audio_in_sample_rate=RATE, audio_out_sample_rate=24_000)
    await run_test(Pipeline(stages), frames_to_send=microphone(), pipeline_params=params, start_timeout=120)
    print(json.dumps([[turn["pause"], turn["heard"]] for turn in turns]))


asyncio.run(main())
