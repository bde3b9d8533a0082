"""Each stage is killed before, at and after the first audio."""

import os
import signal

import openai
import pytest

from tests.engines.vllm_omni.cases import CASES, ask, open_stream, read, sound_in
from tests.running import wait_for

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

LONG = {"max_tokens": 1000, "ignore_eos": True, "stage_params": {"talker": {"max_tokens": 150}}}
"""The thinker is still writing when the second audio comes."""
MOMENTS = {"before": 0, "at": 1, "after": 2}
AGAIN = "going over the answer again"


@pytest.fixture(scope="module")
def fault_free(running):
    return ask(running.client, CASES["text"], **LONG)


def killing(running, stage, sounds, settings):
    """The events of an answer, during which the stage dies. The client has some text by then."""
    pid, is_alive = running.pids()[stage], True
    try:
        for event in open_stream(running.client, CASES["text"], **settings):
            yield event
            sounds -= bool(sound_in(event))
            if is_alive and sounds <= 0:
                os.kill(pid, signal.SIGKILL)
                is_alive = False
    finally:
        assert not is_alive
        wait_for(lambda: running.pids()[stage] != pid, 400)


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("stage", ["thinker", "talker", "code2wav"])
def test_the_answer_is_the_fault_free_one(running, fault_free, stage, moment):
    runs = running.log.count(AGAIN)
    assert read(killing(running, stage, MOMENTS[moment], LONG))[0] == fault_free
    if moment != "before":  # a decoder needs only the talker's log
        assert running.log.count(AGAIN) - runs == (stage != "code2wav")


def test_a_sampled_answer_goes_on_from_its_own_tokens(running, fault_free):
    """The conductor would end it at the first token that differs."""
    hot = LONG | {"temperature": 2, "stage_params": {"talker": {"max_tokens": 150, "temperature": 2}}}
    runs = running.log.count(AGAIN)
    answer, _ = read(killing(running, "talker", 2, hot))
    assert (answer.tokens, answer.samples) == (fault_free.tokens, fault_free.samples)
    assert running.log.count(AGAIN) == runs + 1
    assert ask(running.client, CASES["text"], **hot).text != answer.text


def test_an_answer_that_has_begun_ends_with_its_conductor_by_name(running):
    with pytest.raises(openai.APIError, match="stage 'conductor': its replica was lost"):
        read(killing(running, "conductor", 1, LONG))
