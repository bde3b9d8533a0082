"""Which stage gets which setting, for the engines that the toy pipelines lack."""

import json

import pytest

from omnistage.chunks import Text
from omnistage.gateway.openai.chat_body import ChatBody
from omnistage.gateway.server.bodies import parse
from omnistage.routing.failure import Failure
from omnistage.transport.codec import TEXT
from tests.gateway.in_process import pipeline_of

THINK = {"name": "think", "output": "text", "vllm": {"model": "a/b"}}
SPEAK = {"name": "speak", "inputs": ["think"], "output": "audio", "piper": {"voice": "en_US-a-low"}}
OMNI = [
    {"name": "thinker", "output": "text", "vllmOmni": {"model": "a/b", "stage": "thinker"}},
    {
        "name": "talker",
        "inputs": ["thinker"],
        "output": "audio",
        "vllmOmni": {"model": "a/b", "stage": "talker"},
    },
]


async def params_by_stage(stages, **fields):
    pipeline = pipeline_of(*stages)
    try:
        body = parse({"messages": [{"role": "user", "content": "x"}], **fields}, ChatBody)
        plan = pipeline.plan_chat(TEXT, ("text", "audio"))
        ask = body.ask(
            id="1",
            plan=plan,
            chunks=[Text("x")],
            streamed=False,
            settings=body.settings(plan, body.given("voice")),
        )
        async with pipeline.run(ask) as reading:
            return {stage: json.loads(context)[1] for stage, context in reading.run.spec.contexts.items()}
    finally:
        pipeline.router.close()


async def test_each_engine_gets_its_own_and_the_more_exact_address_wins():
    assert await params_by_stage(
        [THINK, SPEAK],
        temperature=1,
        top_k=1,
        seed=1,
        audio={"voice": "a"},
        sampling_params_list=[{"top_k": 2, "seed": 2}, {"speed": 2}],
        stage_params={"think": {"seed": 3}},
    ) == {"think": {"temperature": 1, "top_k": 2, "seed": 3}, "speak": {"voice": "a", "speed": 2}}


async def test_a_conductor_gets_its_members_settings():
    listed = {"sampling_params_list": [{"top_k": 1}, {"top_k": 2}], "stage_params": {"talker": {"seed": 3}}}
    (params,) = (await params_by_stage(OMNI, temperature=0, audio={"voice": "a"}, **listed)).values()
    assert params == {"temperature": 0, "voice": "a", **listed}


async def test_a_setting_that_no_stage_would_get_is_refused():
    with pytest.raises(Failure, match="negative_prompt: no stage that this request needs takes it"):
        await params_by_stage([THINK, SPEAK], negative_prompt="dog")
