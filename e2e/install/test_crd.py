"""What the API server itself accepts and refuses."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from e2e.product import pipeline, python_stage

pytestmark = [pytest.mark.usefixtures("operator"), pytest.mark.timeout(300)]

PIPER = {"piper": {"voice": "en_US-ljspeech-medium"}}
SPEAK = {"name": "speak", "output": "audio", **PIPER}
EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/**/*.yaml"))


def try_out(cluster, document):
    arguments = ("apply", "-n", "default", "--dry-run=server", "-o", "json", "-f", "-")
    return cluster.kubectl(*arguments, stdin=json.dumps(document), check=False)


@pytest.mark.parametrize(
    ("stages", "words"),
    [
        ([SPEAK | {"vllm": {"model": "m"}}], ["spec.stages[0]", "stage 'speak' has more than one engine"]),
        ([{"name": "speak", "output": "audio"}], ["spec.stages[0]", "stage 'speak' has no engine"]),
        ([SPEAK | {"name": "gateway"}], ["spec.stages[0].name", "'gateway' is reserved"]),
        ([SPEAK | {"inputs": ["speak"]}], ["spec.stages[0].inputs", "stage 'speak' reads itself"]),
        (
            [{"name": "first", **PIPER}, SPEAK | {"inputs": ["first", "thnik"]}],
            ["stage 'speak', inputs: unknown input 'thnik'"],
        ),
        ([SPEAK, SPEAK], ["spec.stages[1]", "Duplicate value", "speak"]),
        ([{"name": "speak", **PIPER}], ["no stage has an `output`"]),
        ([SPEAK, SPEAK | {"name": "sing"}], ["stage 'speak', output: another stage has the same output"]),
        ([SPEAK | {"replcas": 2}], ['unknown field "spec.stages[0].replcas"']),
        ([SPEAK | {"replicas": -1}], ["spec.stages[0].replicas"]),
        ([SPEAK | {"name": "Speak"}], ["spec.stages[0].name"]),
    ],
    ids=lambda value: value[-1] if isinstance(value[0], str) else "",
)
def test_apply_refuses(cluster, stages, words):
    result = try_out(cluster, pipeline("bad", *stages))
    assert result.returncode == 1
    assert all(word in result.stderr for word in words), result.stderr


def test_a_spec_is_stored_as_written_with_no_defaults(cluster):
    stage = SPEAK | {
        "params": {"speed": 1.5, "nested": {"list": [1, "a"]}},
        "resources": {"requests": {"cpu": 0.5, "memory": "1Gi"}, "limits": {"cpu": 2}},
        "podTemplate": {"spec": {"priorityClassName": "high"}},
    }
    document = pipeline("good", stage, stageDefaults={"replicas": 3})
    result = try_out(cluster, document)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["spec"] == document["spec"]


def test_the_largest_graph_fits_the_budget_for_rules(cluster):
    names = [f"{'s' * 60}-{index:02}" for index in range(32)]
    stages = [{"name": name, "inputs": ["request", *names[:at]], **PIPER} for at, name in enumerate(names)]
    stages[-1]["output"] = "audio"
    result = try_out(cluster, pipeline("large", *stages))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_are_accepted(cluster, example):
    cluster.kubectl("apply", "-n", "default", "--dry-run=server", "-f", example)


def test_explain_describes_fields(cluster):
    text = cluster.wait_for(lambda: cluster.kubectl("explain", "omnipipeline.spec.stages.gpu").stdout)
    assert "GPUs for each pod." in text


def test_several_stages_may_yield_data_or_nothing(cluster):
    stages = [python_stage(f"s{n}", "C", output=output) for n, output in enumerate(["data", "none"] * 2)]
    assert try_out(cluster, pipeline("sinks", *stages)).returncode == 0


def test_all_that_the_production_example_becomes_is_accepted(cluster, namespace):
    file = next(path for path in EXAMPLES if path.parent.name == "production" and path.stem == "pipeline")
    objects = subprocess.check_output([sys.executable, "-m", "omnistage", "render", "-f", file], text=True)
    result = cluster.kubectl("apply", "-n", namespace, "--dry-run=server", "-f", "-", stdin=objects)
    assert "deployment.apps/omni-conductor created" in result.stdout
    assert "Warning" not in result.stderr
