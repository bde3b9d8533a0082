"""`omnistage plan`: from what a request costs at each stage, to the replicas for a number of GPUs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from sys import maxsize

from rich.box import SIMPLE_HEAD
from rich.table import Table

from omnistage.bench.findings import Level, advise
from omnistage.spec.gpu_budget import Claim, in_gpus, pace, split, throughput, why_no_more
from omnistage.spec.pipeline import OmniPipeline

_ROUNDING = 1e-9
_POINTS = 12
_BAR = 30


@dataclass(frozen=True)
class Plan:
    gpus: int
    replicas: dict[str, int]
    """The fewest that give the throughput, also of the stages that have no GPU."""
    requests_per_second: float
    bottleneck: str


def claims_of(pipeline: OmniPipeline) -> list[Claim]:
    """Of each stage with pods of its own. The bounds of `autoscaling` hold, and a fixed count is open."""
    return [
        Claim.of(stage) if stage.autoscaling else replace(Claim.of(stage), least=1, most=maxsize)
        for stage in pipeline.stages
        if not stage.colocate_with
    ]


def work_under_load(levels: Sequence[Level]) -> dict[str, float]:
    """At the highest level with no error. At a low one, an engine that batches looks cheaper than it is."""
    if not (sound := [level for level in levels if not level["errors"]]):
        return {}
    first, last = sound[0], sound[-1]
    work = dict(last["replicaSecondsPerRequest"])
    if (advice := advise(sound)) and advice["saturated"] and (stage := advice["bottleneck"]) in work:
        times, alone = last["stages"][stage], first["stages"].get(stage, last["stages"][stage])
        # It got slower with slots to spare, so the most that its replicas do is what they were seen to do.
        if times["computingSeconds"] > max(2 * alone["computingSeconds"], 10 * times["waitingSeconds"]):
            work[stage] = max(work[stage], times["replicas"] / last["requestsPerSecond"])
    return work


def work_of_pods(pipeline: OmniPipeline, work: Mapping[str, float]) -> dict[str, float]:
    """Colocated stages need as many replicas as the busiest of them."""
    return {
        host.name: max(work.get(mate.name, 0) for mate in host.pod_mates(pipeline.stages))
        for host in pipeline.stages
        if not host.colocate_with
    }


def plan_for(gpus: int, claims: Sequence[Claim], work: Mapping[str, float]) -> Plan:
    most = {claim.stage: claim.most for claim in claims} | split(gpus, [c for c in claims if c.gpus], work)
    rate = throughput(most, work)
    replicas = {claim.stage: max(claim.least, ceil(rate * work[claim.stage] - _ROUNDING)) for claim in claims}
    return Plan(gpus, replicas, rate, min(most, key=lambda stage: pace(stage, most, work)))


def plans_around(gpus: int, claims: Sequence[Claim], work: Mapping[str, float]) -> list[Plan]:
    """From the fewest GPUs that will do, to twice as many as were asked for."""
    least = sum(claim.least * claim.gpus for claim in claims)
    step = ceil((2 * gpus - least + 1) / _POINTS)
    return [plan_for(count, claims, work) for count in sorted({*range(least, 2 * gpus + 1, step), gpus})]


def table(plan: Plan, claims: Sequence[Claim], work: Mapping[str, float]) -> Table:
    result = Table(box=SIMPLE_HEAD, padding=0)
    for title in ("stage", "replica-ms a request", "replicas", "GPUs", "enough for req/s"):
        result.add_column(f" {title}", justify="right", overflow="fold")
    for claim in claims:
        stage, count = claim.stage, plan.replicas[claim.stage]
        enough = f"{pace(stage, plan.replicas, work):.4g}" if work[stage] else "not reached"
        result.add_row(stage, f"{1000 * work[stage]:.4g}", str(count), str(count * claim.gpus), enough)
    return result


def in_words(plan: Plan, claims: Sequence[Claim]) -> str:
    (claim,) = (each for each in claims if each.stage == plan.bottleneck)
    spare = plan.gpus - sum(plan.replicas[each.stage] * each.gpus for each in claims)
    return (
        f"With {in_gpus(plan.gpus)}, expect {plan.requests_per_second:.3g} requests a second, "
        "if full replicas keep the pace that was measured. "
        f"Stage {claim.stage!r} limits the pipeline: {why_no_more(claim, plan.replicas[claim.stage])}."
        + (f" {in_gpus(spare)} would be left over." if spare else "")
    )


def chart(plans: Sequence[Plan], chosen: Plan, claims: Sequence[Claim]) -> str:
    """The plot, for a terminal."""
    stages, best = [claim.stage for claim in claims if claim.gpus], plans[-1].requests_per_second
    lines = [f"  GPUs  {'requests a second':<{_BAR + 8}}  {' + '.join(stages)}"]
    for plan in plans:
        bar = f"{'#' * round(_BAR * plan.requests_per_second / best)} {plan.requests_per_second:.3g}"
        counts = " + ".join(str(plan.replicas[stage]) for stage in stages)
        lines.append(f"{'>' if plan == chosen else ' '}{plan.gpus:>5}  {bar:<{_BAR + 8}}  {counts}")
    return "\n".join(lines)


def plot(plans: Sequence[Plan], chosen: Plan, claims: Sequence[Claim], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    rate, replicas = figure.subplots(1, 2)
    budgets = [plan.gpus for plan in plans]
    rate.plot(budgets, [plan.requests_per_second for plan in plans], "o-")
    for stage in (claim.stage for claim in claims if claim.gpus):
        replicas.plot(budgets, [plan.replicas[stage] for plan in plans], "o-", label=stage)
    replicas.legend()
    for axes, label in ((rate, "requests a second"), (replicas, "replicas")):
        axes.axvline(chosen.gpus, color="grey", linestyle="--")
        axes.set(xlabel="GPUs", xticks=budgets, ylabel=label, ylim=(0, None))
    figure.savefig(path)
