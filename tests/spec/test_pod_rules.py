import pytest

from omnistage.spec.faults import InvalidPipeline
from omnistage.spec.parse import parse_pipeline
from tests.operator.clusters import document

SCALING = {"maxReplicas": 2}


def vllm(role=None, model="m", **args):
    return {"python": None, "vllm": {"model": model, "role": role, "args": args}}


def pair(first, second, **spec):
    pipeline = document("a", "b", spec=spec, **second)
    pipeline["spec"]["stages"][0] |= first
    return parse_pipeline(pipeline)


def guest(**fields):
    return {"colocateWith": "a", **fields}


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({}, {"replicas": 2, "autoscaling": SCALING}, "replicas: set `replicas` or `autoscaling`"),
        ({}, {"autoscaling": SCALING | {"minReplicas": 3}}, "maxReplicas: 2 is below"),
        ({}, {"autoscaling": SCALING | {"triggers": [{"type": "cron"}]}}, "triggers[0]: a trigger needs"),
        ({}, {"rollout": {"maxSurge": "0%"}}, "set maxUnavailable: 1"),
        ({}, vllm(tensor_parallel_size=2) | {"gpu": {}}, "tensor-parallel-size 2 the model uses 2"),
        (
            {},
            vllm(tensor_parallel_size=2, enable_expert_parallel=True) | {"gpu": {"count": 4}},
            "gpu.count is 4",
        ),
        ({}, {"colocateWith": "aa"}, "did you mean 'a'"),
        ({}, {"colocateWith": "b"}, "name another stage"),
        ({"colocateWith": "b"}, guest(), "name a stage with its own"),
        ({}, guest(replicas=2), "set `replicas` there"),
        (
            vllm(),
            guest(python=None, piper={"voice": "v"}, output="audio"),
            "none of our images has piper and vllm",
        ),
        (
            {"env": [{"name": "X", "value": "1"}]},
            guest(env=[{"name": "X", "value": "2"}]),
            "X has another value",
        ),
        (vllm(gpu_memory_utilization=0.9) | {"gpu": {}}, guest(**vllm()), "do not fit in its GPU's memory"),
        (vllm("prefill"), vllm(), "its reader needs `vllm.role: decode`"),
        (vllm("prefill"), vllm("decode", "other"), "need the same model"),
        (vllm("prefill") | {"accepts": ["text"]}, vllm("decode"), "give both the same `accepts`"),
    ],
)
def test_a_fault_says_what_to_change(first, second, words):
    with pytest.raises(InvalidPipeline) as caught:
        pair(first, second)
    assert words in str(caught.value)


def test_a_gateway_cannot_scale_to_zero():
    with pytest.raises(InvalidPipeline, match="must be at least 1"):
        pair({}, {}, gateway={"autoscaling": SCALING | {"minReplicas": 0}})


def test_colocated_stages_share_the_gpu_and_what_is_left_of_its_memory():
    def shares(**flags):
        stages = pair(vllm(**flags) | {"gpu": {}, "replicas": 3}, guest(**vllm())).stages
        assert (stages[1].gpu, stages[1].replicas) == (stages[0].gpu, 3)
        return [stage.vllm.args["gpu-memory-utilization"] for stage in stages]

    assert shares() == [0.45, 0.45]
    assert shares(gpu_memory_utilization=0.6) == [0.6, 0.3]


def test_several_gpus_mean_tensor_parallelism_unless_the_flags_say_otherwise():
    stages = pair(
        vllm() | {"gpu": {"count": 2}}, vllm(pipeline_parallel_size=2) | {"gpu": {"count": 2}}
    ).stages
    assert [stage.vllm.args for stage in stages] == [
        {"tensor-parallel-size": 2},
        {"pipeline-parallel-size": 2},
    ]


def test_a_stages_own_count_wins_over_default_autoscaling():
    stages = pair({"replicas": 4}, {}, stageDefaults={"autoscaling": SCALING | {"minReplicas": 2}}).stages
    assert [(stage.replicas, bool(stage.autoscaling)) for stage in stages] == [(4, False), (2, True)]
