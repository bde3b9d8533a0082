"""The real render and balancer, around a model of HPAs, pods and traffic that takes no time."""

import random
from itertools import groupby
from math import ceil

import pytest

from omnistage_operator.installation import Installation
from omnistage_operator.observed import Observed, Reports
from omnistage_operator.scaling.balance import Balancer
from omnistage_operator.scaling.depth import Load
from omnistage_operator.scaling.fleet import Fleet
from omnistage_operator.status.compute import status_of
from tests.operator.clusters import document, find, pod_of, rendered

HPA = "HorizontalPodAutoscaler"
STAGES = ("think", "speak")
SLOTS, STEP, DRAIN, START = 32, 5, 20, 30


def pipeline_with(budget, hold=30, **speak):
    scaling = {"maxReplicas": 20, "behavior": {"scaleDown": {"stabilizationWindowSeconds": hold}}}
    defaults = {"gpu": {}, "maxConcurrency": SLOTS, "autoscaling": scaling}
    return document(
        *STAGES, spec={"stageDefaults": defaults} | ({"gpuBudget": budget} if budget else {}), **speak
    )


def ceilings(objects):
    return tuple(find(objects, HPA, stage)["spec"]["maxReplicas"] for stage in STAGES)


class Model:
    """`costs` are replica-seconds for a request at a full replica. `batching` is the part of a request's time
    that comes from the others in its batch. With `arrivals`, what cannot be served is lost in the queue."""

    def __init__(self, budget, costs, batching=0.0, arrivals=None, noise=0.0, **fields):
        self.budget, self.costs, self.batching, self.arrivals = budget, costs, batching, arrivals
        self.document, self.noise, self.dice = pipeline_with(budget, **fields), noise, random.Random(0)
        self.objects, self.balancer, self.now = rendered(self.document), Balancer(), 0
        self.starts, self.ends = {stage: [0] for stage in STAGES}, {stage: [] for stage in STAGES}
        self.needed, self.served = dict.fromkeys(STAGES, 0.0), dict.fromkeys(STAGES, 0.0)
        self.history, self._rendered_for = [], None

    @property
    def ready(self):
        return tuple(sum(at <= self.now for at in self.starts[stage]) for stage in STAGES)

    def observed(self):
        pods = []
        for stage in STAGES:
            find(self.objects, "Deployment", stage)["spec"]["replicas"] = len(self.starts[stage])
            pods += [pod_of(self.objects, stage)] * (len(self.starts[stage]) + len(self.ends[stage]))
        reports = Reports(shares=self.balancer.shares, limit=self.balancer.limit)
        return Observed(
            self.objects,
            pods=pods,
            autoscalers=[o for o in self.objects if o["kind"] == HPA],
            reports=reports,
        )

    def run(self, seconds):
        """Returns each split that was ready, in turn."""
        seen = []
        for _ in range(seconds // STEP):
            self.now += STEP
            loads = self._loads()
            self.balancer.observe(Fleet.of(observed := self.observed()).workloads, loads, self.now)
            if (
                state := (self.balancer.shares, len(observed.pods), ceilings(self.objects))
            ) != self._rendered_for:
                self.objects, self._rendered_for = rendered(self.document, self.observed()), state
            assert sum(ceilings(self.objects)) <= self.budget
            for stage, ceiling in zip(STAGES, ceilings(self.objects), strict=True):
                self._scale(
                    stage, min(ceiling, max(len(self.starts[stage]), ceil(loads[stage].depth / 22.4)))
                )
            assert sum(map(len, [*self.starts.values(), *self.ends.values()])) <= self.budget
            seen.append(self.ready)
        return [each for each, _ in groupby(seen)]

    def _scale(self, stage, count):
        starts = self.starts[stage]
        self.ends[stage] = [at for at in self.ends[stage] if at > self.now]
        self.ends[stage] += [self.now + DRAIN] * (len(starts) - count)
        self.starts[stage] = starts[:count] + [self.now + START] * (count - len(starts))

    def _loads(self):
        most = {
            s: ready / self.costs[s] for s, ready in zip(STAGES, self.ready, strict=True) if self.costs[s]
        }
        rate = offered = self.arrivals or min(most.values())
        loads = {}
        for stage, ready in zip(STAGES, self.ready, strict=True):
            is_full = stage in most and rate >= most[stage]
            rate = min(rate, most.get(stage, rate))
            use = rate * self.costs[stage] / ready
            occupancy = use * (1 - self.batching) / (1 - self.batching * use)
            computing = SLOTS * ready * min(1, occupancy * self.dice.gauss(1, self.noise))
            self.needed[stage] += offered * STEP * (stage in most)
            self.served[stage] += rate * STEP * (stage in most)
            loads[stage] = Load(
                depth=computing + 500 * is_full,
                computing=computing,
                needed={"g": int(self.needed[stage])},
                served={"g": int(self.served[stage])},
                capacity=SLOTS,
                ready=ready,
            )
        return loads


@pytest.mark.parametrize("arrivals", [None, 200])
def test_gpus_follow_the_mix_without_ever_exceeding_the_budget_or_going_back(arrivals):
    model = Model(8, {"think": 0.1, "speak": 0}, arrivals=arrivals, noise=0.05)
    assert model.run(200)[-1] == (7, 1)
    model.costs["speak"] = 0.3
    splits = model.run(600)
    assert splits[-1] == (2, 6)
    assert [think for think, _ in splits] == sorted((think for think, _ in splits), reverse=True)
    assert model.run(600) == [(2, 6)]


def test_engines_that_batch_look_idle_when_they_are_not_and_still_settle():
    model = Model(9, {"think": 0.1, "speak": 0.12}, batching=0.9, hold=300)
    assert model.run(1200)[-1] == (4, 5)
    assert model.run(900) == [(4, 5)]


def test_unused_gpus_move_at_once_and_running_replicas_only_after_their_window():
    model = Model(8, {"think": 0.1, "speak": 0}, hold=600)
    assert model.run(120)[-1] == (7, 1)
    model.costs["speak"] = 0.3
    assert model.run(550) == [(7, 1)]
    status = status_of(model.document, model.observed(), None, "2030-01-01T00:00:00Z")
    assert status["bottleneck"]["stage"] == "speak"
    assert "`scaleDown` window" in status["bottleneck"]["message"]
    assert [(row["ceiling"], row["maxReplicas"]) for row in status["stages"]] == [(7, 20), (1, 20)]
    assert model.run(300)[-1] == (2, 6)


def test_a_new_operator_goes_on_with_a_move_that_is_half_made():
    model = Model(8, {"think": 0.1, "speak": 0})
    model.run(200)
    model.costs["speak"] = 0.3
    while not model.ends["think"]:
        model.run(STEP)
    think, speak = ceilings(model.objects)
    assert think + speak < 8
    model.balancer = Balancer()
    model.balancer.observe = lambda *_: None  # as if no pod answered it
    assert model.run(DRAIN + START + 2 * STEP) == [(think, speak), (think, 8 - think)]


def test_the_status_names_a_bound_that_is_not_the_budget():
    model = Model(8, {"think": 0.1, "speak": 0.9}, autoscaling={"maxReplicas": 3})
    model.run(200)
    assert model.balancer.limit == ("speak", "it has its `maxReplicas` of 3")


def test_fixed_stages_come_first_and_keda_gets_the_ceiling_too():
    pipeline = pipeline_with(8, replicas=3, gpu={"count": 2})
    objects = rendered(pipeline, installation=Installation("keda", has_keda=True))
    assert find(objects, "ScaledObject", "think")["spec"]["maxReplicaCount"] == 2


def test_a_budget_that_is_added_keeps_the_counts_and_restarts_no_pod():
    before = rendered(pipeline_with(None))
    for stage, count in zip(STAGES, (5, 1), strict=True):
        find(before, "Deployment", stage)["spec"]["replicas"] = count
    after = rendered(pipeline_with(6), Observed(before))
    assert ceilings(after) == (5, 1)
    assert [pod_of(after, stage) for stage in STAGES] == [pod_of(before, stage) for stage in STAGES]
    assert "share" not in str(find(before, "Deployment", "think")["metadata"])
