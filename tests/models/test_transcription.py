import re
from itertools import accumulate
from pathlib import Path

import jiwer
import numpy as np
import pytest

from tests.gateway.realtime.talking import QUESTION
from tests.models.speech import (
    MODEL,
    RATE,
    as_wav,
    assert_heard,
    assert_same_words,
    despite_mishearing,
    hear,
    say,
    words,
)

pytestmark = [pytest.mark.models, pytest.mark.timeout(900)]

GERMAN = Path(__file__).with_name("german.ogg")
"""Guten Morgen. Ich habe eine Frage. Wie ist das Wetter heute in Berlin? Spoken by eSpeak NG."""
SENTENCES = [
    "Good morning, and thank you for calling the office.",
    "The road to the station is being repaired, and the traffic has been very slow all week.",
    "Most drivers are going over the bridge, which adds about a quarter of an hour.",
    "What happens if the weather turns bad?",
    "We send a message to your telephone, and offer you a place on the next train.",
    "You may also ask for your money back.",
    "Please remember to close the window before you leave.",
]
# Whisper tends to stop at a pause of a few seconds, with the rest of its window unread.
PAUSES = [2, 3.5, 0.3, 3.5, 0.5, 3.5, 2]


def with_hiss(pcm, level=60):
    samples = np.frombuffer(pcm, "<i2") / 2 + np.random.default_rng(0).normal(0, level, len(pcm) // 2)
    return as_wav(samples.astype("<i2").tobytes())


@despite_mishearing
def test_a_long_call_has_every_sentence_once_and_cues_that_start_with_them(client):
    turns = [
        bytes(2 * round(RATE * pause)) + say(client, sentence, response_format="pcm")
        for pause, sentence in zip(PAUSES, SENTENCES, strict=True)
    ]
    options = {"model": MODEL, "file": ("a.wav", with_hiss(b"".join(turns))), "language": "en"}
    *deltas, done = client.audio.transcriptions.create(**options, stream=True)
    errors = jiwer.process_words(" ".join(words(" ".join(SENTENCES))), " ".join(words(done.text)))
    assert "".join(event.delta for event in deltas) == done.text
    assert_heard(max(errors.deletions, errors.insertions) <= 2, done.text)

    srt = client.audio.transcriptions.create(**options, response_format="srt")
    cues = re.findall(r"00:00:([\d,]+) --> 00:00:([\d,]+)\n(.*?)\n\n", srt, re.S)
    assert words(" ".join(text for _, _, text in cues)) == words(done.text)
    starts = np.array([float(start.replace(",", ".")) for start, _, _ in cues])
    spoken = np.add([0, *accumulate(len(turn) / 2 / RATE for turn in turns[:-1])], PAUSES)
    assert all(np.abs(starts - time).min() < 0.4 for time in spoken), (spoken, srt)


@pytest.mark.parametrize(("format", "nothing"), [("text", "\n"), ("srt", "")])
def test_hiss_gives_no_text(client, format, nothing):
    file = ("a.wav", with_hiss(bytes(2 * RATE * 5)))
    assert client.audio.transcriptions.create(model=MODEL, file=file, response_format=format) == nothing


@despite_mishearing
def test_faint_speech_is_heard(client):
    faint = np.frombuffer(say(client, SENTENCES[-1], response_format="pcm"), "<i2") // 200
    assert_same_words(SENTENCES[-1], hear(client, as_wav(faint.tobytes()), language="en"))


@pytest.mark.filterwarnings("ignore:deprecated")
def test_each_recording_is_heard_in_its_own_language_and_can_be_translated(client):
    def heard(file, **options):
        reply = client.audio.transcriptions.create(
            model=MODEL, file=file.read_bytes(), response_format="verbose_json", **options
        )
        return reply.language, reply.text

    for file, language in ((GERMAN, "de"), (QUESTION, "en")):
        assert heard(file) == heard(file, language=language) == heard(file)  # a wrong guess, and a right one
    assert "question" in words(client.audio.translations.create(model=MODEL, file=GERMAN.read_bytes()).text)
