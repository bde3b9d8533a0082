"""Tools, grammars, logprobs, stop strings and sound tracks, also while the model speaks."""

import json

import openai
import pytest

from tests.engines.vllm_omni.cases import CASES, ask, film, messages_of

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

HELLO = CASES["text"]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'


def saying(text):
    """A grammar makes random weights write what a trained model would."""
    return {"structured_outputs": {"choice": [text]}, "max_tokens": 200}


def chat(client, messages=None, **extra):
    return client.chat.completions.create(
        model="tiny", messages=messages or messages_of(HELLO), extra_body=extra
    )


def test_a_schema_shapes_the_answer(client):
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    whitespace = dict.fromkeys(map(str, (*range(188, 221), *range(300, 1300))), -100)
    answer = chat(client, response_format=shape, max_tokens=200, logit_bias=whitespace).choices[0]
    assert json.loads(answer.message.content) in ({"city": "Oslo"}, {"city": "Rome"})
    with pytest.raises(openai.BadRequestError) as refused:
        chat(client, structured_outputs={"regex": "("})
    assert refused.value.param


def test_logprobs_come_with_speech_and_change_nothing(client):
    spoken = {"modalities": ["text", "audio"], "audio": {"format": "pcm16"}}
    plain, scored = (
        chat(client, **spoken, **more).choices[0] for more in ({}, {"logprobs": True, "top_logprobs": 2})
    )
    items = scored.logprobs.content
    assert scored.message.audio.data == plain.message.audio.data
    assert "".join(item.token for item in items) == plain.message.audio.transcript
    assert {len(item.top_logprobs) for item in items} == {2}
    assert all(0 > item.logprob == item.top_logprobs[0].logprob for item in items)


def test_a_tool_is_called_and_its_result_reaches_the_model(client):
    reply = chat(client, tools=TOOLS, **saying(CALL))
    (call,) = (message := reply.choices[0].message).tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
    assert (reply.choices[0].finish_reason, message.content or "") == ("tool_calls", "")
    assert reply.usage.prompt_tokens > chat(client).usage.prompt_tokens + 50

    def after(result):
        told = {"role": "tool", "tool_call_id": call.id, "content": result}
        return chat(client, [*messages_of(HELLO), message.model_dump(exclude_none=True), told], tools=TOOLS)

    assert after("heavy rain").usage.prompt_tokens == after("rain").usage.prompt_tokens + len("heavy ")
    assert after("rain").usage.prompt_tokens > reply.usage.prompt_tokens + len(call.function.arguments) + 30


def test_a_tool_call_is_never_spoken(client):
    heard = ask(client, HELLO, tools=TOOLS, **saying(f"I look.{CALL}"))
    assert heard.text == "I look."
    assert heard.digest == ask(client, HELLO, tools=TOOLS, tool_choice="none", **saying("I look.")).digest
    assert heard.digest != ask(client, HELLO, tools=TOOLS, tool_choice="none", **saying("I took.")).digest
    spoken = {"modalities": ["text", "audio"], "audio": {"format": "pcm16"}}
    message = chat(client, tools=TOOLS, **spoken, **saying(CALL)).choices[0].message
    assert message.tool_calls
    assert not (message.audio and message.audio.data)


def test_speech_ends_at_a_stop_string(client):
    stopped = ask(client, HELLO, stop=[" Then"], **saying("Go. Then wait."))
    assert (stopped.text, stopped.digest) == ("Go.", ask(client, HELLO, **saying("Go.")).digest)


def test_a_video_s_sound_is_heard_in_step_with_its_frames(client):
    def scores(messages, in_step):
        reply = chat(client, messages, logprobs=True, mm_processor_kwargs={"use_audio_in_video": in_step})
        return reply.usage.prompt_tokens, [item.logprob for item in reply.choices[0].logprobs.content]

    apart, low, high, silent = (
        scores(film(0.1), False),
        *(scores(film(pitch), True) for pitch in (0.1, 0.9, 0)),
    )
    assert silent[0] == scores(film(0), False)[0] + 2 * 13 + 2  # 13 tokens a second, between two marks
    assert len({tuple(logprobs) for _, logprobs in (apart, low, high, silent)}) == 4
    later = [{"role": "assistant", "content": "A film."}, {"role": "user", "content": "And?"}]
    assert scores([*film(0.1), *later], True) != scores([*film(0.9), *later], True)
    assert scores(messages_of(HELLO), True) == scores(messages_of(HELLO), False)


def test_each_stage_takes_the_settings_that_vllm_omnis_clients_send_it(client):
    thinker, talker = {"stop_token_ids": [151645]}, {"detokenize": False, "stop_token_ids": [2150]}
    listed = [thinker, talker, {"detokenize": True, "top_k": -1, "max_tokens": 65_536}]
    assert ask(client, CASES["text"], sampling_params_list=listed) == ask(client, CASES["text"])
    with pytest.raises(openai.APIError, match="has no token 5000"):
        ask(client, CASES["text"], stage_params={"talker": {"stop_token_ids": [5000], "min_tokens": 9}})
