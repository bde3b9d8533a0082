"""A vLLM-Omni model in a pipeline: its rules, and how it folds into one node."""

import pytest
import yaml

from omnistage.routing.plan import plan_chat
from omnistage.spec.configs import WorkerConfig
from omnistage.spec.faults import InvalidPipeline
from omnistage.spec.parse import parse_pipeline
from omnistage.transport.codec import AUDIO, IMAGE, TEXT, kinds_in
from tests.engines.vllm_omni import tiny

OWN = {"python": {"class": "any:Class"}}


def parsed(*others, **changes):
    stages = {stage["name"]: stage for stage in tiny.stages("some/model", True)}
    for name, change in changes.items():
        stages[name]["vllmOmni"]["args"] |= change.pop("args", {})
        stages[name] |= change
    document = yaml.safe_load((tiny.ROOT / "examples/omni/bagel.yaml").read_text())
    return parse_pipeline(document | {"spec": {"stages": [*reversed(stages.values()), *others]}})


def conductor(**fields):
    return {"name": "boss", "vllmOmni": {"model": "some/model", "stage": "conductor"}, **fields}


def in_sessions(mode="duplex", **changes):
    return {name: {"args": {"session-mode": mode}} | changes.get(name, {}) for name in tiny.SAMPLING}


def test_only_a_full_duplex_model_changes_the_stored_graph():
    assert parsed(**in_sessions()).graph.nodes[0].duplex
    assert parsed(**in_sessions("turn")).graph.manifest() == parsed().graph.manifest()


def test_a_conductor_is_added_and_knows_its_members_in_order():
    pipeline = parsed()
    (added,) = [stage for stage in pipeline.stages if stage.is_conductor]
    assert [member.name for member in WorkerConfig.of(pipeline, added).members] == list(tiny.SAMPLING)
    assert [node.name for node in pipeline.graph.nodes] == ["conductor"]
    assert [stage.name for stage in parsed(conductor()).stages if stage.is_conductor] == ["boss"]


def test_other_stages_stand_before_and_after_and_only_what_is_read_is_wanted():
    guard = OWN | {"name": "guard", "accepts": ["text"]}
    effect = OWN | {"name": "effect", "inputs": ["code2wav"], "accepts": ["audio"], "output": "audio"}
    graph = parsed(guard, effect, thinker={"inputs": ["guard"]}, code2wav={"output": None}).graph
    _, model, last = plan_chat(graph, TEXT | IMAGE, ("text", "audio"))
    assert {(edge.origin, edge.kinds & (TEXT | IMAGE)) for edge in model.edges} >= {("request", IMAGE)}
    assert [(edge.origin, edge.kinds) for edge in last.edges] == [("conductor", AUDIO)]
    _, model = plan_chat(graph, TEXT, ("text",))
    assert not any("audio" in kinds_in(kinds) for kinds in model.consumers.values())


@pytest.mark.parametrize(
    ("others", "changes", "message"),
    [
        ([], {"code2wav": {"inputs": ["thinker"]}}, "form a line"),
        ([], {"talker": {"inputs": ["thinker", "request"]}}, r"write \[thinker\]"),
        ([], {"talker": {"args": {"async_chunk": False}}}, "same value as in stage 'thinker'"),
        ([], {"talker": {"args": {"connector-extra": 3}}}, "must be a map"),
        ([], {"talker": {"args": {"devices": "1"}}}, "set the stage's `gpu`"),
        ([], {"talker": {"accepts": ["text"]}}, "first stage, 'thinker'"),
        ([], {"talker": {"args": {"enable-return-routed-experts": True}}}, "only a first stage"),
        ([], in_sessions("both"), "must be turn or duplex"),
        ([OWN | {"name": "audit", "output": "none"}], in_sessions(), "would go round stage 'audit'"),
        ([], in_sessions(thinker={"output": None}), "need both as an `output`"),
        ([conductor(), conductor(name="other")], {}, "set its `replicas`"),
        ([conductor(output="image")], {}, "has no `output`"),
        ([conductor(), OWN | {"name": "x", "inputs": ["boss"], "output": "image"}], {}, "list one of"),
        ([conductor(vllmOmni={"model": "typo", "stage": "conductor"})], {}, "nothing to conduct"),
    ],
)
def test_faults(others, changes, message):
    with pytest.raises(InvalidPipeline, match=message):
        parsed(*others, **changes)
