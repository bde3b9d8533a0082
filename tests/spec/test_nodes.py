"""The field `nodes`."""

import pytest

from omnistage.spec.configs import WorkerConfig
from omnistage.spec.faults import InvalidPipeline
from omnistage.spec.parse import parse_pipeline
from tests.operator.clusters import document

TP, PP = "tensor-parallel-size", "pipeline-parallel-size"
NIXL = {"kv-transfer-config": {"kv_connector": "NixlConnector"}}


def parsed(*others, args=None, spec=None, **fields):
    engine = {} if fields.keys() & {"piper", "vllmOmni"} else {"vllm": {"model": "m", "args": args or {}}}
    pipeline = document("think", spec=spec)
    pipeline["spec"]["stages"] = [{"name": "think", "output": "text", "nodes": 2} | engine | fields, *others]
    return parse_pipeline(pipeline)


@pytest.mark.parametrize(
    ("fields", "args"),
    [
        ({"gpu": {"count": 8}}, {TP: 8, PP: 2}),
        ({}, {TP: 1, PP: 2}),
        ({"gpu": {"count": 8}, "args": {TP: 16}}, {TP: 16}),
        ({"gpu": {"count": 8}, "args": NIXL}, NIXL | {TP: 16}),
        ({"gpu": {"count": 4}, "vllmOmni": {"model": "m", "stage": "thinker"}}, {TP: 8}),
    ],
)
def test_the_ranks_fill_all_nodes(fields, args):
    stage = parsed(**fields).stages[0]
    assert stage.source.args == args
    assert stage.replica_gpus == 2 * fields.get("gpu", {}).get("count", 0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"gpu": {"count": 8}, "args": {TP: 8}}, "uses 8 of them, but gpu.count is 8 on each of 2 nodes"),
        ({"args": {TP: 3}}, "3 ranks, which 2 nodes cannot share"),
        ({"args": {"node-rank": 1}}, "omnistage tells each node where it stands"),
        ({"args": {"distributed-executor-backend": "uni"}}, "only `mp` and `ray` span nodes"),
        ({"args": {"distributed-executor-backend": "ray", "data-parallel-size": 2}}, "it needs `mp`"),
        ({"piper": {"voice": "v"}, "output": "audio"}, "runs in one pod"),
        ({"spec": {"encryption": True}}, "ranks talk in the clear"),
    ],
)
def test_what_cannot_span_nodes_is_refused(fields, message):
    with pytest.raises(InvalidPipeline, match=message):
        parsed(**fields)


def test_a_group_shares_no_pod():
    guest = {"name": "log", "output": "none", "colocateWith": "think", "python": {"class": "m:C"}}
    with pytest.raises(InvalidPipeline, match="shares none with another stage"):
        parsed(guest)


def test_only_a_stage_that_sets_it_has_it_in_its_config():
    plain, grouped = parse_pipeline(document("think")), parsed()
    assert "nodes" not in WorkerConfig.of(plain, plain.stages[0]).to_json()
    assert WorkerConfig.of(grouped, grouped.stages[0]).stage.nodes == 2
