"""A Pipecat voice bot's turn through its stock OpenAI services. It runs in an environment of its own."""

import asyncio
import json
import sys

from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.stt import OpenAISTTService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.tests.utils import run_test

RATE = 24_000


def service(kind, **settings):
    return kind(base_url=sys.argv[1], api_key="none", settings=kind.Settings(model="voice", **settings))


async def through(services, *sent):
    params = PipelineParams(audio_in_sample_rate=RATE, audio_out_sample_rate=RATE, enable_usage_metrics=True)
    down, up = await run_test(
        Pipeline(services), frames_to_send=sent, pipeline_params=params, start_timeout=120
    )
    assert not (errors := [frame for frame in [*down, *up] if isinstance(frame, frames.ErrorFrame)]), errors
    return down


def sound_in(passed):
    return b"".join(frame.audio for frame in passed if isinstance(frame, frames.TTSAudioRawFrame))


async def hear(pcm):
    passed = await through(
        [service(OpenAISTTService)],
        frames.VADUserStartedSpeakingFrame(),
        frames.InputAudioRawFrame(pcm, RATE, 1),
        frames.VADUserStoppedSpeakingFrame(),
    )
    return " ".join(frame.text for frame in passed if isinstance(frame, frames.TranscriptionFrame))


async def main():
    asked = frames.TTSSpeakFrame("What is the capital of France?")
    question = await hear(sound_in(await through([service(OpenAITTSService, speed=0.9)], asked)))
    bot = [service(OpenAILLMService, temperature=0, max_completion_tokens=24), service(OpenAITTSService)]
    passed = await through(bot, frames.LLMContextFrame(LLMContext([{"role": "user", "content": question}])))
    answer = " ".join(frame.text for frame in passed if isinstance(frame, frames.TTSTextFrame))
    print(json.dumps({"question": question, "answer": answer, "spoken": await hear(sound_in(passed))}))


asyncio.run(main())
