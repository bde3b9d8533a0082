"""A replica takes as many listeners as it can keep ahead of."""

import asyncio
from math import inf

import pytest
import yaml

from omnistage.worker.listeners import LINGER_SECONDS, TRIAL_SECONDS, Listeners
from tests.running import up

COSTS = {
    "takes turns at 10 times real time": (lambda n: 0.1 * n, 6),
    "takes turns at 1.5 times": (lambda n: n / 1.5, 1),
    "batches": (lambda n: 0.2 + 0.01 * (n - 1), 41),
    "is flat and then takes turns": (lambda n: 0.15 * max(1, n / 8), 32),
    "sends its work elsewhere": (lambda n: 0.75, 64),
    "is paced in real time": (lambda n: 1.0, 64),
    "can never keep ahead": (lambda n: 3.0 * n, 64),
}


class Overloaded:
    """Whoever may come in does, up to 64."""

    def __init__(self):
        self.time = 100.0
        self.listeners = Listeners(lambda: self.time)
        self.listeners.join()

    def run(self, cost, pieces):
        admitted = []
        for _ in range(pieces):
            admitted.append(count := max(1, int(min(self.listeners.limit + 1e-6, 64))))
            self.listeners.note(0.5, 0.5 * cost(count), count)
            self.time += 0.5 / count
        return admitted


@pytest.mark.parametrize("kind", COSTS)
def test_the_limit_settles_where_a_listener_is_just_kept_ahead(kind):
    cost, expected = COSTS[kind]
    admitted = Overloaded().run(cost, 1000)
    assert admitted[0] == 1
    assert admitted[-1] == pytest.approx(expected, rel=0.1)
    if cost(1) < 0.5:
        assert max(map(cost, admitted)) < 1.25


def test_the_limit_waits_for_the_newest_listeners_to_show_what_they_cost():
    listeners = Overloaded().listeners
    listeners.note(2, 0.4, 1, place=1)
    for place, limit in [(1, 3), (3, 7), (2, 7), (7, 15)]:
        listeners.note(2, 0.4, listeners.limit, place)
        assert listeners.limit == pytest.approx(limit)


def test_a_bad_moment_does_not_hold_for_good():
    replica = Overloaded()
    assert replica.run(lambda n: 0.5 if n == 1 else 50, 30)[-1] == 1
    assert replica.run(lambda n: 0.45 + 0.05 * n, 2000)[-1] == 6


@pytest.mark.parametrize(
    "kind", ["takes turns at 10 times real time", "is paced in real time", "can never keep ahead"]
)
def test_it_settles_too_if_its_trial_showed_nothing(kind):
    (cost, expected), replica = COSTS[kind], Overloaded()
    replica.time += TRIAL_SECONDS
    assert replica.run(cost, 400)[-1] == expected


def test_there_is_no_limit_without_a_listener_or_after_a_trial_that_showed_nothing():
    replica = Overloaded()
    assert replica.listeners.limit == 1
    replica.time += TRIAL_SECONDS
    assert replica.listeners.limit == inf
    replica.listeners.note(0.5, 0.05, 1)
    assert replica.listeners.limit == pytest.approx(6)
    replica.listeners.leave()
    assert replica.listeners.limit == pytest.approx(6)
    replica.time += LINGER_SECONDS
    assert (replica.listeners.limit, replica.listeners.learnt_limit) == (inf, pytest.approx(6))


SPEAKER = '''
import asyncio

import numpy as np

from omnistage import Audio, Engine


class Speaker(Engine):
    """At most five times as fast as real time, for all listeners together. It says how many it has."""

    def __init__(self):
        self.lock, self.count = asyncio.Lock(), 0

    async def generate(self, request):
        self.count += 1
        try:
            for _ in range(4):
                async with self.lock:
                    await asyncio.sleep(0.05)
                yield Audio(np.full(6000, self.count / 256, np.float32), 24_000)
                yield Audio([], 24_000)
        finally:
            self.count -= 1
'''


@pytest.mark.slow
@pytest.mark.parametrize(("fields", "allowed"), [({}, range(1, 5)), ({"maxConcurrency": 12}, range(5, 13))])
async def test_a_burst_at_a_new_python_stage_waits_its_turn_unless_the_file_says(tmp_path, fields, allowed):
    (tmp_path / "stages.py").write_text(SPEAKER)
    stage = {"name": "speak", "output": "audio", "python": {"class": "stages:Speaker"}} | fields
    head = {"apiVersion": "omnistage.io/v1alpha1", "kind": "OmniPipeline", "metadata": {"name": "talk"}}
    (file := tmp_path / "pipeline.yaml").write_text(yaml.safe_dump(head | {"spec": {"stages": [stage]}}))
    with up(file) as running:
        async with running.async_client() as client:
            asked = {"model": "talk", "voice": "alloy", "input": "Hello.", "response_format": "pcm"}
            replies = await asyncio.gather(*(client.audio.speech.create(**asked) for _ in range(12)))
    assert all(len(reply.content) == 4 * 6000 * 2 for reply in replies)
    assert max(round(max(memoryview(reply.content).cast("h")) / 128) for reply in replies) in allowed
