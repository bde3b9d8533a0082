"""An omni model that a `python` stage calls."""

import pytest
from msgspec import json

from omnistage import Engine, Text
from omnistage.routing.plan import plan_chat
from omnistage.routing.run import Run
from omnistage.routing.run_spec import RunSpec
from omnistage.spec.faults import InvalidPipeline
from omnistage.transport.codec import TEXT, to_record
from omnistage_operator.render.network import readers_of
from tests.simulation import World, pipeline_of, texts

MODEL = {"thinker": None, "talker": ["thinker"], "code2wav": ["talker"]}


def pipeline_with(calls, *others, **changes):
    members = [
        {"name": name, "inputs": inputs, "replicas": 0, "vllmOmni": {"model": "m", "stage": name}}
        | changes.get(name, {})
        for name, inputs in MODEL.items()
    ]
    return pipeline_of({"name": "agent", "calls": calls, "output": "text"}, *members, *others)


def test_it_runs_only_when_called_and_all_its_stages_serve_the_route():
    graph = pipeline_with(["thinker", "code2wav"]).graph
    assert [(node.name, node.inputs, node.calls) for node in graph.nodes] == [
        ("conductor", [], []),
        ("agent", ["request"], ["conductor"]),
    ]
    assert graph.route_stages() == {"chat": ["agent", "conductor", *MODEL]}
    assert "agent" in readers_of(graph)["conductor"]


@pytest.mark.parametrize(
    ("calls", "others", "changes", "message"),
    [
        (["thinker"], [], {"code2wav": {"output": "audio"}}, "it runs only when it is called"),
        (["thinker"], [{"name": "x", "inputs": ["code2wav"], "output": "audio"}], {}, "it runs only when"),
        (["boss"], [{"name": "boss", "vllmOmni": {"model": "m", "stage": "conductor"}}], {}, "its model's"),
    ],
)
def test_a_model_that_could_never_be_heard_is_refused(calls, others, changes, message):
    with pytest.raises(InvalidPipeline, match=message):
        pipeline_with(calls, *others, **changes)


async def test_the_name_says_what_is_wanted_and_the_clients_settings_reach_its_stages():
    class Conductor(Engine):
        async def generate(self, request):
            yield Text(json.encode([sorted(request.wanted), request.params]).decode())

    class Agent(Engine):
        async def generate(self, request):
            with pytest.raises(ValueError, match="does not list 'talker'"):
                request.call("talker", Text("x"))
            for stage in ("thinker", "code2wav"):
                own = {"stage_params": {"talker": {"seed": 1, "top_k": 1}}}
                async for chunk in request.call(stage, Text("x"), params=own):
                    yield chunk

    world = World(pipeline_with(["thinker", "code2wav"]), {"agent": Agent, "conductor": Conductor})
    await world.settle()
    context = json.encode([[], {}, {}, {"stage_params": {"talker": {"seed": 2}}}])
    plan = plan_chat(world.graph, TEXT, ["text"])
    run = Run(world.routers[0], RunSpec("r", plan, [to_record(Text("x"))], {"agent": context}, True))
    (answer,) = await world.finish(texts(run))
    params = {"stage_params": {"talker": {"seed": 2, "top_k": 1}}}
    assert list(map(json.decode, answer["text"])) == [
        [["reasoning", "text", "toolCall"], params],
        [["audio", "image", "reasoning", "text", "toolCall", "video"], params],
    ]
    await world.assert_all_released()
