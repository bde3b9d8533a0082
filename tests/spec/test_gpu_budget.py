import random
from itertools import product

import pytest

from omnistage.spec.faults import InvalidPipeline
from omnistage.spec.gpu_budget import Claim, split, throughput
from omnistage.spec.parse import parse_pipeline
from tests.operator.clusters import document


def test_no_split_is_faster_and_a_split_gives_itself():
    dice = random.Random(0)
    for _ in range(200):
        claims = [
            Claim(name, dice.choice([1, 1, 2, 4]), least := dice.randint(1, 2), least + dice.randint(0, 6))
            for name in "abc"
        ]
        work = {name: dice.choice([0, dice.random(), dice.random()]) for name in "abc"}
        gpus = sum(claim.least * claim.gpus for claim in claims) + dice.randint(0, 12)
        possible = [
            dict(zip("abc", counts, strict=True))
            for counts in product(*(range(claim.least, claim.most + 1) for claim in claims))
            if sum(count * claim.gpus for count, claim in zip(counts, claims, strict=True)) <= gpus
        ]
        found = split(gpus, claims, work)
        assert found in possible
        assert throughput(found, work) == max(throughput(each, work) for each in possible)
        assert split(gpus, claims, found) == found


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "gpuBudget: no stage has a `gpu`"),
        ({"gpu": {"count": 2}, "replicas": 2}, "need 4 GPUs at the least (a 4)"),
        ({"gpu": {"count": 4}, "autoscaling": {"minReplicas": 0, "maxReplicas": 2}}, "need 4 GPUs"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused(fields, words):
    with pytest.raises(InvalidPipeline) as caught:
        parse_pipeline(document("a", spec={"gpuBudget": 3}, **fields))
    assert words in str(caught.value)


def test_a_colocated_stage_needs_no_gpus_of_its_own():
    pipeline = document(
        "a", "b", spec={"gpuBudget": 2, "stageDefaults": {"gpu": {"count": 2}}}, colocateWith="a"
    )
    assert [stage.replica_gpus for stage in parse_pipeline(pipeline).stages] == [2, 0]


def test_a_replica_of_several_nodes_claims_all_their_gpus_and_can_sleep():
    scaling = {"maxReplicas": 2, "idleAction": "sleep"}
    stage = {"name": "a", "output": "text", "nodes": 2, "gpu": {"count": 4}, "autoscaling": scaling}
    given = document("a") | {"spec": {"stages": [stage | {"vllm": {"model": "m"}}]}}
    (stage,) = parse_pipeline(given).stages
    assert Claim.of(stage).gpus == 8
    assert stage.source.args["enable-sleep-mode"]
