"""What a conductor makes of a request's settings and input."""

import numpy as np
import pytest

from omnistage import Image, RequestError, Text
from omnistage.engines.vllm_omni.orchestrator.conversation import build_turns
from omnistage.engines.vllm_omni.orchestrator.settings import Diffusion, Sampling, Writing, share_out
from omnistage.spec.stage import Stage

MEMBERS = [
    Stage(name="thinker", params={"temperature": 0.5, "max_tokens": 9}),
    Stage(name="talker", params={"voice": "ethan", "top_k": 3, "seed": 1}),
]


def shared(params, takes=(Writing, Sampling), route="text", members=MEMBERS, chat=True):
    return share_out(params, members, takes, route, chat)


def test_the_more_particular_setting_wins():
    listed, named = [{}, {"top_k": 4, "seed": 2}], {"talker": {"seed": 3}}
    settings = shared({"max_tokens": 5, "sampling_params_list": listed, "stage_params": named})
    assert settings.stages == [{"temperature": 0.5, "max_tokens": 5}, {"top_k": 4, "seed": 3}]
    assert settings.prompt == {"voice": "ethan"}
    assert shared({"voice": "chelsie"}).prompt == {"voice": "chelsie"}


def test_a_picture_s_settings_go_to_the_diffusion_stage():
    params = {"n": 2, "size": "96x64", "negative_prompt": "fog"}
    settings = shared(params, (Writing, Diffusion), "image", [Stage(name="thinker"), Stage(name="dit")])
    assert settings.stages == [{}, {"num_outputs_per_prompt": 2, "width": 96, "height": 64}]
    assert settings.prompt == {"negative_prompt": "fog"}


def test_a_speech_model_leaves_a_chat_s_sampling_to_the_language_model():
    speaker = {"takes": [Sampling], "route": "speech", "members": [Stage(name="tts")]}
    assert shared({"max_tokens": 5}, **speaker).stages == [{}]
    assert shared({"seed": 5}, **speaker, chat=False).stages == [{"seed": 5}]


@pytest.mark.parametrize(
    ("params", "param"),
    [
        ({"bad_words": []}, "bad_words"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"seed": 2**63}, "seed"),
        ({"stage_params": {"talker": {"stop_token_ids": [-1]}}}, "stop_token_ids"),
        ({"stage_params": {"talker": {"repetition_penalty": 0}}}, "repetition_penalty"),
        ({"stage_params": {"talker": 3}}, "stage_params"),
        ({"stage_params": []}, "stage_params"),
        ({"stage_params": {"taker": {}}}, "stage_params"),
        ({"sampling_params_list": [{}, {}, {}]}, "sampling_params_list"),
        ({"sampling_params_list": [1]}, "sampling_params_list"),
    ],
)
def test_what_a_stage_cannot_take_is_refused_by_name(params, param):
    with pytest.raises(RequestError) as refused:
        shared(params)
    assert refused.value.param == param


def test_the_last_turn_keeps_the_client_s_order_whatever_arrives_first():
    earlier = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}
    messages = [
        {"role": "user", "content": [earlier | {"uuid": "another client's"}]},
        {"role": "assistant", "content": "A dot."},
        {"role": "user", "content": [{"type": "text", "text": "unguarded"}, {"type": "image_url"}]},
    ]
    picture = Image(np.zeros((2, 2, 3), np.uint8), source="request")
    turns = build_turns(messages, [picture, Text("guar", source="guard"), Text("ded", source="guard")])
    assert [turn["content"] for turn in turns[:2]] == [[earlier], "A dot."]
    assert [part.get("text", part["type"]) for part in turns[2]["content"]] == ["guarded", "image_url"]
