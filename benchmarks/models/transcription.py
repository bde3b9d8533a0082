"""Words lost in long recordings, against transformers, and a short question's time, against a commit."""

import io
import tempfile
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import jiwer
import numpy as np
import soxr
import yaml
from numpy.typing import NDArray

from benchmarks.direct import ROOT
from benchmarks.figures import HEADER, Figure
from benchmarks.released import environment_of
from tests.models.speech import RATE, as_wav, hear, say, words
from tests.running import Running, up

SENTENCES = Path(__file__).with_suffix(".txt").read_text().splitlines()
QUESTION = "What is the capital of France?"
PAIRS = 15
RECORDINGS = {"a reading": (0.0, 0.0, 0.0), "a call": (0.2, 2.0, 100.0)}
"""The shortest and the longest pause added after a sentence, and the level of the hiss in 16 bits."""

_LISTEN, _, _SPEAK = (_EXAMPLE := yaml.safe_load((ROOT / "examples/voice.yaml").read_text()))["spec"][
    "stages"
]


def pipeline(path: Path, *stages: dict[str, object]) -> Path:
    path.write_text(yaml.safe_dump(_EXAMPLE | {"spec": {"stages": list(stages)}}))
    return path


def recording(spoken: list[bytes], shortest: float, longest: float, hiss: float) -> bytes:
    chance = np.random.default_rng(0)
    pcm = b"".join(each + bytes(2 * round(RATE * chance.uniform(shortest, longest))) for each in spoken)
    samples = np.frombuffer(pcm, "<i2") * 0.8 + chance.normal(0, hiss, len(pcm) // 2)
    return bytes(as_wav(samples.astype("<i2").tobytes()))


def at_16_khz(wav: bytes) -> NDArray[np.float32]:
    with wave.open(io.BytesIO(wav)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
    return np.asarray(soxr.resample(samples, RATE, 16_000))


def long_form(wav: bytes) -> str:
    """transformers' sequential decoding, greedy as ours is."""
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    name = _LISTEN["vllm"]["model"]
    processor, model = (
        WhisperProcessor.from_pretrained(name),
        WhisperForConditionalGeneration.from_pretrained(name),
    )
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
    features = processor(at_16_khz(wav), sampling_rate=16_000, return_tensors="pt", **whole)
    ids = model.generate(**features, language="en", task="transcribe", return_timestamps=True, num_beams=1)
    return str(processor.batch_decode(ids, skip_special_tokens=True)[0])


def words_kept(name: str, text: str) -> int:
    errors = jiwer.process_words(" ".join(words(" ".join(SENTENCES))), " ".join(words(text)))
    print(f"{name}: {errors.deletions} lost, {errors.insertions} added, {errors.substitutions} misheard")
    return errors.hits + errors.substitutions


def seconds_for(running: Running, wav: bytes) -> float:
    started = time.perf_counter()
    assert hear(running.client, wav)
    return time.perf_counter() - started


@click.command(help=__doc__)
@click.argument("commit")
def main(commit: str) -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        ThreadPoolExecutor() as threads,
        environment_of(commit) as old,
    ):
        folder = Path(scratch)
        with (
            up(pipeline(folder / "ours.yaml", _LISTEN, _SPEAK | {"inputs": ["request"]}), 600) as ours,
            up(pipeline(folder / "theirs.yaml", _LISTEN), 600, old) as theirs,
        ):
            question = say(ours.client, QUESTION)
            pairs = [(seconds_for(ours, question), seconds_for(theirs, question)) for _ in range(1 + PAIRS)]
            now, before = zip(*pairs[1:], strict=True)
            figures = [Figure(f"A short question, {commit}", "s", now, before, at_most=1.3)]
            spoken = [say(ours.client, sentence, response_format="pcm") for sentence in SENTENCES]
            for name, shape in RECORDINGS.items():
                wav = recording(spoken, *shape)
                title = f"{name} of {len(wav) / 2 / RATE:.0f} s"
                heard = [threads.submit(hear, side.client, wav, language="en") for side in (ours, theirs)]
                peer = words_kept(f"{title}, transformers", long_form(wav))
                words_kept(f"{title}, {commit}", heard[1].result())
                kept = words_kept(f"{title}, ours", heard[0].result())
                figures.append(Figure(f"Words kept in {title}, transformers", "", [kept], [peer], at_least=1))
    print(HEADER, *(figure.row() for figure in figures), sep="\n")


if __name__ == "__main__":
    main()
