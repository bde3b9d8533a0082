import json

import pytest
import yaml
from click.testing import CliRunner

from omnistage.bench.plan import claims_of, plan_for, work_under_load
from omnistage.cli.plan import plan
from tests.running import up
from tests.simulation import pipeline_of

STAGES = """
import asyncio
from omnistage import Engine, Text

class Agent(Engine):
    async def generate(self, request):
        await asyncio.sleep(0.2)
        async for chunk in request.call("large", Text("hi")):
            yield chunk

class Large(Engine):
    max_concurrency = 2

    async def generate(self, request):
        await asyncio.sleep(0.2)
        yield Text("a")
"""
AGENT = {"name": "agent", "output": "text", "calls": ["large"], "maxConcurrency": 8}
LARGE = {"name": "large", "python": {"class": "made:Large"}}


def written(path, *stages, **spec):
    path.write_text(yaml.safe_dump(pipeline_of(*stages, **spec).manifest()))
    return str(path)


@pytest.mark.slow
def test_it_measures_each_stage_also_a_called_one_and_through_several_gateways(tmp_path):
    (tmp_path / "made.py").write_text(STAGES)
    stages = AGENT | {"python": {"class": "made:Agent"}}, LARGE
    file = written(tmp_path / "gpus.yaml", *stages, stageDefaults={"gpu": {}})
    other = written(tmp_path / "other.yaml", {"name": "else", "output": "text", "gpu": {}})
    with up(written(tmp_path / "p.yaml", *stages, gateway={"replicas": 2})) as running:
        options = ["--url", running.url, "--gpus", "5", "-c", "16", "-n", "1"]
        result = CliRunner().invoke(plan, ["-f", file, *options, "--json", "-", "--plot", tmp_path / "p.svg"])
        assert "runs another pipeline" in CliRunner().invoke(plan, ["-f", other, *options]).stderr
        assert (
            "nothing was measured" in CliRunner().invoke(plan, ["-f", file, *options, "--watch", "1"]).stderr
        )
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)
    work = found["replicaSecondsPerRequest"]
    assert work["large"] >= 0.099
    assert work["agent"] >= 0.024
    assert found["replicas"]["large"] > found["replicas"]["agent"]
    assert found["requestsPerSecond"] == min(count / work[name] for name, count in found["replicas"].items())
    assert ">    5  ###" in result.stderr
    assert "<svg" in (tmp_path / "p.svg").read_text()


def test_a_stage_on_the_cpu_gets_the_replicas_that_keep_up_and_its_bound_can_limit():
    def planned(**agent):
        claims = claims_of(pipeline_of(AGENT | agent, LARGE | {"gpu": {"count": 2}}))
        found = plan_for(9, claims, {"agent": 0.3, "large": 0.1})
        return found.replicas, round(found.requests_per_second), found.bottleneck

    assert planned() == ({"agent": 12, "large": 4}, 40, "large")
    assert planned(autoscaling={"maxReplicas": 6}) == ({"agent": 6, "large": 2}, 20, "agent")


def test_a_stage_that_slows_down_with_slots_to_spare_costs_what_it_was_seen_to():
    def level(clients, rate):
        times = {
            "waitingSeconds": 0,
            "computingSeconds": clients / rate,
            "queueDepth": clients,
            "replicas": 1,
        }
        counts = {
            "concurrency": clients,
            "requests": 9,
            "requestsPerSecond": rate,
            "underruns": 0,
            "errors": {},
        }
        return counts | {"stages": {"a": times}, "replicaSecondsPerRequest": {"a": clients / rate / 128}}

    assert work_under_load([level(1, 2), level(16, 9.5), level(64, 10)]) == {"a": 0.1}


@pytest.mark.parametrize(
    ("fields", "options", "words"),
    [
        ({}, ["--gpus", "4"], "has a `gpu`"),
        ({"gpu": {"count": 8}}, ["--gpus", "4"], "need 8 GPUs at the least"),
        ({"gpu": {}}, [], "Give --gpus"),
    ],
)
def test_what_cannot_be_planned_is_said_before_any_request(tmp_path, fields, options, words):
    file = written(tmp_path / "p.yaml", {"name": "a", "output": "text", **fields})
    result = CliRunner().invoke(plan, ["-f", file, "--url", "unused.invalid", *options])
    assert result.exit_code
    assert words in result.stderr
