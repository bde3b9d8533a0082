"""From what clients saw and what the gateway counted, to a bottleneck and a queue depth to scale on."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from omnistage.bench.sweep import Seen

Counts = dict[tuple[str, str], float]
"""By metric and stage."""
Level = dict[str, Any]

_RUNS = ("omnistage_runs_total", "")
_WORK = "omnistage_stage_work_seconds_total"
_NEARLY_ALL = 0.9
_HEADROOM = 0.7


def counts_in(page: str) -> Counts:
    samples = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
    return {(s.name, s.labels.get("stage", "")): s.value for s in samples if set(s.labels) <= {"stage"}}


def work_between(before: Counts, after: Counts) -> dict[str, float]:
    """The replica-seconds that the mean request cost at each stage."""
    gained = {key: count - before.get(key, 0) for key, count in after.items()}
    if (runs := gained.get(_RUNS, 0)) <= 0:
        return {}
    return {
        stage: seconds / runs for (name, stage), seconds in gained.items() if name == _WORK and seconds > 0
    }


def summarise(clients: int, seen: Seen, before: Counts, after: Counts) -> Level:
    def gained(name: str, stage: str) -> float:
        return after.get((f"omnistage_{name}", stage), 0) - before.get((f"omnistage_{name}", stage), 0)

    stages = {}
    for stage in dict.fromkeys(stage for _, stage in after):
        if (count := gained("stage_wait_seconds_count", stage)) > 0:
            stages[stage] = {
                "waitingSeconds": gained("stage_wait_seconds_sum", stage) / count,
                "computingSeconds": gained("stage_compute_seconds_total", stage) / count,
                "replicas": int(after["omnistage_stage_replicas", stage]),
            }
    rate = len(seen.whole) / seen.seconds
    for times in stages.values():  # Little's law
        held = times["waitingSeconds"] + times["computingSeconds"]
        times["queueDepth"] = rate * held / max(1, times["replicas"])
    return {
        "concurrency": clients,
        "requests": len(seen.whole),
        "errors": dict(seen.errors),
        "requestsPerSecond": rate,
        "tokensPerSecond": seen.tokens / seen.seconds,
        "firstTextSeconds": _percentiles(seen.first_text),
        "firstAudioSeconds": _percentiles(seen.first_audio),
        "wholeSeconds": _percentiles(seen.whole),
        "underruns": seen.underruns,
        "stages": stages,
        "replicaSecondsPerRequest": work_between(before, after),
    }


def advise(levels: Sequence[Level]) -> dict[str, Any] | None:
    """The knee is the lowest level with nearly the best throughput, among those with no error or new gaps."""
    loaded = max(levels, key=lambda level: level["concurrency"])
    if not loaded["stages"] or not loaded["requests"]:
        return None
    stages: Mapping[str, Any] = loaded["stages"]
    bottleneck = max(
        stages, key=lambda name: stages[name]["waitingSeconds"] + stages[name]["computingSeconds"]
    )
    measured = sorted(
        (lv for lv in levels if lv["requests"] and bottleneck in lv["stages"]),
        key=lambda lv: lv["concurrency"],
    )
    gaps = measured[0]["underruns"] / measured[0]["requests"]
    sound = [
        lv for lv in measured if not lv["errors"] and lv["underruns"] / lv["requests"] <= gaps
    ] or measured[:1]
    best = max(level["requestsPerSecond"] for level in sound)
    knee = next(level for level in sound if level["requestsPerSecond"] >= _NEARLY_ALL * best)
    return {
        "bottleneck": bottleneck,
        "kneeConcurrency": knee["concurrency"],
        "saturated": knee is not loaded,
        "targetQueueDepth": max(1, round(_HEADROOM * knee["stages"][bottleneck]["queueDepth"])),
    }


def _percentiles(values: Sequence[float]) -> dict[str, float] | None:
    ordered = sorted(values)
    return {f"p{p}": ordered[ceil(p / 100 * len(ordered)) - 1] for p in (50, 90, 99)} if ordered else None
