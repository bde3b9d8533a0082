"""Each kind of fault names its stage, its field and its line."""

import pytest

from omnistage.spec.faults import InvalidPipeline
from omnistage.spec.files import read_pipelines

GOOD = """\
apiVersion: omnistage.io/v1alpha1
kind: OmniPipeline
metadata:
  name: voice
spec:
  stages:
    - name: think
      output: text
      vllm:
        model: some/model
    - name: speak
      inputs: [think]
      output: audio
      piper: {voice: amy}
"""


def faults_of(text):
    with pytest.raises(InvalidPipeline) as raised:
        read_pipelines(text)
    return raised.value.faults


def in_think(line):
    return GOOD.replace("      output: text\n", f"      output: text\n      {line}\n")


CALLED = "    - {name: x, python: {class: 'm:C'}}\n"


def calling(stages):
    return f"{GOOD}    - {{name: agent, output: image, calls: {stages}, python: {{class: 'm:C'}}}}\n"


def routed(span):
    return f"{GOOD}  routes:\n    speech: {span}\n"


CASES = {
    "cycle": (in_think("inputs: [speak]"), "think", "stages[0].inputs", 9, "think -> speak -> think"),
    "own input": (in_think("inputs: [think]"), "think", "stages[0].inputs", 9, "think -> think"),
    "unknown input": (GOOD.replace("[think]", "[thnik]"), "speak", "stages[1].inputs[0]", 12, "mean 'think'"),
    "input twice": (GOOD.replace("[think]", "[think, think]"), "speak", "stages[1].inputs[1]", 12, "twice"),
    "duplicate name": (
        GOOD.replace("name: speak", "name: think"),
        "think",
        "stages[1].name",
        11,
        "duplicate",
    ),
    "reserved name": (
        GOOD.replace("name: speak", "name: gateway"),
        "gateway",
        "stages[1].name",
        11,
        "reserved",
    ),
    "bad name": (GOOD.replace("name: speak", "name: Speak"), "Speak", "stages[1].name", 11, "lower-case"),
    "no output": (GOOD.replace("output:", "#"), "speak", "stages[1]", 11, "no stage has an `output`"),
    "same output": (
        GOOD.replace("output: audio", "output: text"),
        "speak",
        "stages[1].output",
        13,
        "already",
    ),
    "wrong output": (
        GOOD.replace("output: audio", "output: transcript"),
        "speak",
        "stages[1].output",
        13,
        "yields audio",
    ),
    "two engines": (in_think("piper: {voice: amy}"), "think", "stages[0].piper", 9, "not vllm and piper"),
    "no engine": (GOOD.replace("piper:", "#"), "speak", "stages[1]", 11, "no engine"),
    "misspelt field": (in_think("replcas: 2"), "think", "stages[0].replcas", 9, "mean 'replicas'"),
    "snake case": (
        in_think("max_concurrency: 2"),
        "think",
        "stages[0].max_concurrency",
        9,
        "'maxConcurrency'",
    ),
    "misspelt inner field": (in_think("gpu: {cuont: 1}"), "think", "stages[0].gpu.cuont", 9, "mean 'count'"),
    "missing field": (GOOD.replace("{voice: amy}", "{}"), "speak", "stages[1].piper.voice", 14, "required"),
    "wrong type": (in_think('replicas: "2"'), "think", "stages[0].replicas", 9, "whole number"),
    "out of range": (
        in_think("replicas: -1"),
        "think",
        "stages[0].replicas",
        9,
        "greater than or equal to 0",
    ),
    "bad quantity": (
        in_think("resources: {limits: {memory: 4GB}}"),
        "think",
        "stages[0].resources.limits.memory",
        9,
        "no quantity",
    ),
    "bad class": (
        GOOD.replace("piper: {voice: amy}", "python: {class: shout.py}"),
        "speak",
        "stages[1].python.class",
        14,
        "module:Class",
    ),
    "flag twice": (
        GOOD.replace("some/model", "some/model\n        args: {max_model_len: 1, max-model-len: 2}"),
        "think",
        "stages[0].vllm.args",
        11,
        "given twice",
    ),
    "cannot accept": (in_think("accepts: [data]"), "think", "stages[0].accepts", 9, "cannot take data"),
    "unread stage": (
        GOOD.replace("output: audio", "#").replace("piper: {voice: amy}", "python: {class: 'm:C'}"),
        "speak",
        "stages[1]",
        11,
        "nothing reads",
    ),
    "unknown call": (calling("[spek]"), "agent", "stages[2].calls[0]", 15, "mean 'speak'"),
    "call of itself": (calling("[agent]"), "agent", "stages[2].calls", 15, "agent -> agent"),
    "call by a model": (in_think("calls: [x]") + CALLED, "think", "stages[0].calls", 9, "only a `python`"),
    "called output": (calling("[think]"), "think", "stages[0]", 7, "only when it is called"),
    "route to nowhere": (routed("{from: speak, to: spek}"), None, "routes.speech.to", 16, "mean 'speak'"),
    "route to the wrong kind": (routed("{from: think, to: think}"), None, "routes.speech.to", 16, "no audio"),
}


@pytest.mark.parametrize(("text", "stage", "field", "line", "words"), CASES.values(), ids=CASES)
def test_a_fault_says_where_it_is(text, stage, field, line, words):
    (fault,) = faults_of(text)
    assert (fault.stage, fault.field, fault.line) == (stage, f"spec.{field}", line)
    assert words in fault.message


def test_every_fault_is_reported_in_the_order_of_the_lines():
    text = in_think("replcas: 2").replace("[think]", "[thnik]").replace("amy", "''")
    assert [fault.line for fault in faults_of(text)] == [9, 13, 15]


def test_a_fault_reads_as_a_sentence():
    (fault,) = faults_of(in_think("replcas: 2"))
    assert str(fault) == "stage 'think', spec.stages[0].replcas: unknown field; did you mean 'replicas'?"
