import pytest

from omnistage.routing.failure import Failure
from omnistage.routing.plan import plan_chat, plan_route, showing_prompt
from omnistage.routing.taps import TapPlanner
from omnistage.transport.codec import AUDIO, IMAGE, TEXT, VIDEO
from tests.simulation import pipeline_of

VOICE = pipeline_of(
    {"name": "listen", "output": "transcript", "vllm": {"model": "m", "task": "transcription"}},
    {"name": "think", "inputs": ["listen"], "output": "text", "vllm": {"model": "m"}},
    {"name": "speak", "inputs": ["think"], "output": "audio", "piper": {"voice": "v"}},
).graph


def reads(plan):
    return {step.node.name: {edge.origin: edge.kinds for edge in step.edges} for step in plan}


def test_text_in_skips_the_listener_and_text_out_the_speaker():
    assert reads(plan_chat(VOICE, TEXT, ["text"])) == {"think": {"request": TEXT}}


def test_typed_text_passes_the_listener_by_and_reasoning_never_reaches_the_speaker():
    assert reads(plan_chat(VOICE, TEXT | AUDIO, ["text", "audio"])) == {
        "listen": {"request": AUDIO},
        "think": {"request": TEXT, "listen": TEXT},
        "speak": {"think": TEXT},
    }


def test_other_routes_enter_and_leave_at_their_own_stage():
    assert reads(plan_route(VOICE, "speech", TEXT)) == {"speak": {"request": TEXT}}
    assert reads(plan_route(VOICE, "transcription", AUDIO)) == {"listen": {"request": AUDIO}}


def test_what_one_branch_took_does_not_reach_the_join_through_another():
    graph = pipeline_of(
        {"name": "hear", "accepts": ["audio"]},
        {"name": "see", "accepts": ["image"]},
        {"name": "join", "inputs": ["hear", "see"], "output": "text"},
    ).graph
    assert reads(plan_chat(graph, TEXT | AUDIO | IMAGE, ["text"]))["join"]["request"] == TEXT


def test_a_part_that_no_stage_takes_is_refused_and_not_dropped():
    with pytest.raises(Failure, match="takes video"):
        plan_chat(VOICE, TEXT | VIDEO, ["text"])


def test_a_missing_output_or_route_is_refused():
    graph = pipeline_of({"name": "only", "output": "text"}).graph
    with pytest.raises(Failure, match="no audio output"):
        plan_chat(graph, TEXT, ["audio"])
    with pytest.raises(Failure, match=r"routes\.speech"):
        plan_route(graph, "speech", TEXT)


WHISPER = {"name": "listen", "vllm": {"model": "m", "task": "transcription"}}


def test_a_transcript_of_several_listeners_runs_them_all():
    join = {"name": "join", "inputs": ["listen", "who"], "output": "transcript", "accepts": ["text"]}
    graph = pipeline_of(WHISPER, {"name": "who"}, join).graph
    assert reads(TapPlanner(graph).route) == {
        "listen": {"request": AUDIO},
        "who": {"request": AUDIO},
        "join": {"listen": TEXT, "who": TEXT},
    }


def test_a_transcript_that_no_recording_can_reach_is_no_route():
    deaf = {"name": "deaf", "inputs": ["listen"], "output": "transcript", "accepts": ["audio"]}
    assert TapPlanner(pipeline_of(WHISPER, deaf).graph).route is None


def test_no_language_model_answers_an_earlier_turn_again_for_its_filter():
    think = {"name": "think", "inputs": ["listen"], "vllm": {"model": "m"}}
    graph = pipeline_of(WHISPER, think, {"name": "filter", "inputs": ["think"], "output": "text"}).graph
    assert TapPlanner(graph).of_all(graph.nodes) == {"listen": TEXT}


def names(plan):
    return {step.name for step in plan}


def test_a_sink_makes_no_stage_run_but_those_that_lead_only_to_it():
    graph = pipeline_of(
        {"name": "think", "output": "text", "accepts": ["text"]},
        {"name": "speak", "inputs": ["think"], "output": "audio", "accepts": ["text"]},
        {"name": "mix", "inputs": ["speak"]},
        {"name": "record", "inputs": ["mix"], "output": "none"},
        {"name": "log", "output": "none"},
    ).graph
    assert names(plan_chat(graph, TEXT, ("text",))) == {"think", "log"}
    assert names(plan_chat(graph, TEXT, ("text", "audio"))) == set(graph.by_name)
    assert names(plan_route(graph, "speech", TEXT)) == set(graph.by_name) - {"think"}


def test_a_prompt_is_shown_only_if_the_client_may_see_all_of_it():
    writer = {"name": "think", "inputs": ["retrieve"], "output": "text"}
    graph = pipeline_of({"name": "retrieve"}, writer).graph
    with pytest.raises(Failure, match="'retrieve' yields, which is no output"):
        showing_prompt(plan_chat(graph, TEXT, ("text",)), "return_token_ids")
