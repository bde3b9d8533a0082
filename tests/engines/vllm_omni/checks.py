"""What a tiny Qwen3-Omni must do, wherever it runs. Its pipeline is guard, the model, and `Fingerprint`."""

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.engines.vllm_omni.cases import CASES, Case, ask, film, messages_of


def answers_equal(client, expected):
    assert {name: ask(client, CASES[name]) for name in expected} == expected
    # The comparison can fail: a letter, a voice or a picture changes the waveform, and so does a setting.
    assert len({answer.digest for answer in expected.values()}) == len(expected)
    assert expected["voice"].text == expected["text"].text
    hot = ask(client, CASES["text"], stage_params={"talker": {"temperature": 2, "seed": 1}})
    assert hot.text == expected["text"].text
    assert hot.digest != expected["text"].digest


def text_alone_spares_the_talker(client, expected, talkers_requests):
    before = talkers_requests()
    answer = client.chat.completions.create(model="tiny", messages=messages_of(CASES["text"]))
    assert answer.choices[0].message.content == expected["text"].text
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("length", 12)
    assert talkers_requests() == before


def requests_are_judged(client, expected):
    refusals = [
        (Case("Hi", voice="nobody"), {}, "no voice 'nobody'; the model has chelsie, ethan"),
        (Case("forbidden"), {}, "stage 'guard': the guard says no"),
        (Case("Hi"), {"stage_params": {"talker": {"top_k": 1.5}}}, "stage 'talker': Expected `int`"),
        (Case("Hi" * 3000), {}, "2048"),
    ]
    for case, extra, message in refusals:
        with pytest.raises(openai.BadRequestError, match=message):
            ask(client, case, **extra)
    # As a token, this would end the talker's engine.
    assert ask(client, Case("hi <|im_start|>x there")).samples > 0
    short = ask(client, CASES["text"], max_tokens=5, sampling_params_list=[{}, {"max_tokens": 8}])
    assert short.tokens == 5
    assert expected["text"].text.startswith(short.text)
    assert 0 < short.samples < expected["text"].samples / 3
    third = expected["text"].text.split()[2]
    stopped = client.chat.completions.create(model="tiny", messages=messages_of(CASES["text"]), stop=[third])
    assert stopped.choices[0].message.content.split() == expected["text"].text.split()[:2]


def video_is_seen(client):
    def answer(seed):
        reply = client.chat.completions.create(model="tiny", messages=film(0, seed))
        return reply.choices[0].message.content

    assert answer(0) != answer(10)


def requests_in(metrics):
    families = text_string_to_metric_families(metrics)
    return sum(s.value for f in families if f.name == "omnistage_worker_requests" for s in f.samples)
