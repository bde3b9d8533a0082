"""Splits a number of GPUs between stages, for the operator and for `omnistage plan`.

A stage's work is what the same traffic costs there, in replicas or in replica-seconds. Its pace is its
replicas over its work, and a pipeline goes at the pace of its slowest stage.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Self

from omnistage.spec.stage import Stage


@dataclass(frozen=True)
class Claim:
    """Of a stage, together with those that run in its pods."""

    stage: str
    gpus: int
    """For each replica."""
    least: int
    most: int

    @classmethod
    def of(cls, stage: Stage) -> Self:
        """One that may stop keeps a replica's GPUs, since it must be able to wake at any time."""
        if scaling := stage.autoscaling:
            return cls(stage.name, stage.replica_gpus, max(1, scaling.min_replicas), scaling.max_replicas)
        return cls(stage.name, stage.replica_gpus, stage.replicas, stage.replicas)


def split(gpus: int, claims: Sequence[Claim], work: Mapping[str, float]) -> dict[str, int]:
    """The replicas that give the greatest throughput. Each stage gets its least, even if that is too many.

    Each further replica goes to the slowest stage, since nothing else would help. Once that one can take no
    more, the others share the rest in the same way, as room to grow.
    """
    replicas = {claim.stage: claim.least for claim in claims}
    free = gpus - sum(claim.gpus * claim.least for claim in claims)
    while able := [claim for claim in claims if claim.gpus <= free and replicas[claim.stage] < claim.most]:
        slowest = min(able, key=lambda claim: (pace(claim.stage, replicas, work), replicas[claim.stage]))
        replicas[slowest.stage] += 1
        free -= slowest.gpus
    return replicas


def pace(stage: str, replicas: Mapping[str, int], work: Mapping[str, float]) -> float:
    return replicas[stage] / work[stage] if work[stage] else inf


def throughput(replicas: Mapping[str, int], work: Mapping[str, float]) -> float:
    return min(pace(stage, replicas, work) for stage in replicas)


def why_no_more(claim: Claim, replicas: int) -> str:
    """For the slowest stage of a split."""
    if replicas >= claim.most:
        return f"it has its `maxReplicas` of {claim.most}"
    return f"another replica needs {in_gpus(claim.gpus)}, which no other stage can spare"


def in_gpus(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count} GPUs"
