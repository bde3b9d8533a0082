"""From the end of a spoken question to its answer's first audio, in a conversation played in real time."""

import asyncio
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from time import monotonic

import jiwer
import numpy as np
import soxr

from benchmarks.direct import ROOT
from benchmarks.figures import Figure
from benchmarks.released import RELEASED, environment_of
from tests.gateway.realtime.talking import connected, silence
from tests.models.speech import say, words
from tests.running import Running, up

QUESTIONS = (
    "What is the capital of France?",
    "Why is the sky blue during the day?",
    "How do I make a good cup of tea?",
    "Tell me something about the moon.",
    "What should I bring on a long walk?",
)
SILENCE_SECONDS, TOKENS = 0.5, 40
_PIECE_SECONDS, _QUIET = 0.02, 300
Turns = list[tuple[float, str]]
"""Each one's pause and transcript."""


def _without_silence_at_its_end(pcm: bytes) -> bytes:
    return pcm[: 2 * int(np.flatnonzero(np.abs(np.frombuffer(pcm, "<i2")) > _QUIET)[-1])]


async def _realtime(running: Running, questions: list[bytes]) -> Turns:
    turns = []
    async with connected(running.async_client(), timeout=120) as talk:
        detection = {"type": "server_vad", "silence_duration_ms": round(1000 * SILENCE_SECONDS)}
        await talk.update(
            audio={"input": {"turn_detection": detection}},
            max_output_tokens=TOKENS,
            stage_params={"think": {"temperature": 0}},
        )
        due, size = monotonic(), len(silence(_PIECE_SECONDS))

        async def play(pcm: bytes) -> None:
            nonlocal due
            for start in range(0, len(pcm), size):
                due += _PIECE_SECONDS
                await asyncio.sleep(due - monotonic())
                await talk.play(pcm[start : start + size])

        async def pause_since(ended: float) -> float:
            await talk.until("response.output_audio.delta")
            pause = monotonic() - ended
            await talk.done()
            return pause

        for question in questions:
            await play(silence(1) + question)
            answer = asyncio.create_task(pause_since(monotonic()))
            while not answer.done():
                await play(silence(_PIECE_SECONDS))
            heard = talk.all("conversation.item.input_audio_transcription.completed")[-1]["transcript"]
            turns.append((answer.result(), heard))
    return turns


def _pipecat(running: Running, questions: list[bytes]) -> Turns:
    with TemporaryDirectory() as folder:
        files = [Path(folder, str(number)) for number in range(len(questions))]
        for file, pcm in zip(files, questions, strict=True):
            file.write_bytes(soxr.resample(np.frombuffer(pcm, "<i2"), 24_000, 16_000).tobytes())
        program = [
            ROOT / ".cache/pipecat/bin/python",
            "-P",
            ROOT / "benchmarks/contenders/pipecat_cascade.py",
        ]
        arguments = [f"{running.url}/v1", SILENCE_SECONDS, TOKENS, *files]
        output = subprocess.check_output([str(word) for word in (*program, *arguments)], timeout=900)
    return [(pause, heard) for pause, heard in json.loads(output.splitlines()[-1])]


def _words_right(turns: Turns) -> float:
    said, heard = (" ".join(words(" ".join(texts))) for texts in (QUESTIONS, [text for _, text in turns]))
    return 100 * (1 - float(jiwer.wer(said, heard)))


def measure(rounds: int) -> Iterator[Figure]:
    file, ours = ROOT / "examples" / "voice.yaml", []
    others: dict[str, list[Turns]] = {RELEASED: [], "Pipecat": []}
    with environment_of(RELEASED) as old, up(file, 900) as running, up(file, 900, old) as released:
        for _ in range(1 + rounds):  # the first fills each side's prefix cache alike
            spoken = [say(running.client, question, response_format="pcm") for question in QUESTIONS]
            questions = list(map(_without_silence_at_its_end, spoken))
            ours.append(asyncio.run(_realtime(running, questions)))
            others[RELEASED].append(asyncio.run(_realtime(released, questions)))
            others["Pipecat"].append(_pipecat(running, questions))
    for name, theirs in others.items():
        pauses = [[fmean(pause for pause, _ in turns) for turns in side[1:]] for side in (ours, theirs)]
        yield Figure(f"The pause before a spoken answer, {name}", "s", pauses[0], pauses[1], at_most=0.6)
        right = [[fmean(map(_words_right, side))] for side in (ours, theirs)]
        yield Figure(f"Its question's words heard right, {name}", "%", right[0], right[1], at_least=1)
