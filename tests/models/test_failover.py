import os
import signal

import httpx
import pytest

from tests.models.speech import as_wav, ask_for_speech, assert_same_words, hear
from tests.running import wait_for

pytestmark = [pytest.mark.models, pytest.mark.timeout(1200)]

STORY = "Tell me a long story about a dog, in short sentences."
SETTINGS = {"max_tokens": 90, "extra_body": {"min_tokens": 90}}


@pytest.fixture(scope="module")
def undisturbed(client):
    return ask_for_speech(client, STORY, **SETTINGS)


@pytest.mark.parametrize("stage", ["speak", "think"])
def test_the_answer_survives_a_kill_in_its_middle(voice, client, undisturbed, stage):
    pid, said = voice.pids()[stage], []

    def kill(answer):
        if not said:
            said.append(answer.text)
            os.kill(pid, signal.SIGKILL)

    answer = ask_for_speech(client.with_options(timeout=900), STORY, on_audio=kill, **SETTINGS)
    voice.wait_until_ready()
    assert 0 < len(said[0]) < len(answer.text)
    moved = f'omnistage_failovers_total{{stage="{stage}"}} 1'
    wait_for(lambda: moved in httpx.get(f"{voice.url}/metrics", timeout=60).text, 60)
    assert (answer.text, answer.transcript, answer.finish_reason) == (undisturbed.text, answer.text, "length")
    assert len(answer.pcm) == pytest.approx(len(undisturbed.pcm), rel=0.12)
    assert_same_words(answer.text, hear(client, as_wav(answer.pcm), language="en"))
