import asyncio
import json
from pathlib import Path
from typing import Any, TextIO

import click
import uvloop

from omnistage.bench import plan as planning
from omnistage.bench.findings import work_between
from omnistage.bench.scrape import counts_since, scrape
from omnistage.cli.arguments import file_option, pipelines_in
from omnistage.cli.bench import base_of, console_beside, load_options, measure
from omnistage.spec.gpu_budget import in_gpus


@click.command()
@file_option
@click.option("--url", required=True, help="Where that pipeline runs. Its /metrics must be open.")
@click.option("--gpus", type=click.IntRange(1, 10_000), help="Default: the file's gpuBudget.")
@click.option(
    "--watch",
    type=click.IntRange(1, 86_400),
    metavar="SECONDS",
    help="Send nothing, and measure the requests of its own clients for this long.",
)
@load_options("1,4,16,64")
def plan(
    file: Path,
    url: str,
    gpus: int | None,
    watch: int | None,
    json_file: TextIO | None,
    plot: Path | None,
    **load: Any,
) -> None:
    """Measure a running pipeline, and print the replicas that make the most of a number of GPUs."""
    pipeline, *others = pipelines_in(file)
    if others:
        raise click.ClickException(f"{file} holds {len(others) + 1} pipelines; give a file with one")
    if not (gpus := gpus or pipeline.spec.gpu_budget):
        raise click.UsageError("Give --gpus, or set gpuBudget in the file.")
    claims = planning.claims_of(pipeline)
    if not (least := sum(claim.least * claim.gpus for claim in claims)):
        raise click.ClickException(f"no stage in {file} has a `gpu`; say there what each replica needs")
    if gpus < least:
        raise click.ClickException(f"the stages need {in_gpus(least)} at the least; raise --gpus")

    if watch:
        measured = uvloop.run(_watch(base_of(url), load["api_key"], watch))
    else:
        measured = planning.work_under_load(measure(url, **load))
    if not measured:
        raise click.ClickException(
            "nothing was measured: it takes requests that succeed, a gateway whose /metrics is open, "
            "and images that count omnistage_stage_work_seconds_total"
        )
    if strangers := sorted(measured.keys() - {stage.name for stage in pipeline.stages}):
        raise click.ClickException(f"{url} runs another pipeline: {file} has no stage {strangers[0]!r}")
    work = planning.work_of_pods(pipeline, measured)
    if not any(work[claim.stage] for claim in claims if claim.gpus):
        raise click.ClickException("no request reached a stage with a `gpu`; try --audio, --route or --watch")

    chosen, plans = planning.plan_for(gpus, claims, work), planning.plans_around(gpus, claims, work)
    console = console_beside(json_file)
    console.print(planning.table(chosen, claims, work), planning.in_words(chosen, claims))
    console.print(f"\n{planning.chart(plans, chosen, claims)}", soft_wrap=True)
    if json_file:
        results = {
            "gpus": gpus,
            "replicas": chosen.replicas,
            "requestsPerSecond": chosen.requests_per_second,
            "bottleneck": chosen.bottleneck,
            "replicaSecondsPerRequest": work,
        }
        print(json.dumps(results, indent=1), file=json_file)
    if plot:
        planning.plot(plans, chosen, claims, plot)


async def _watch(url: str, key: str | None, seconds: int) -> dict[str, float]:
    if not (before := await scrape(url, key)):
        return {}
    click.echo(f"Watching {url} for {seconds} s", err=True)
    await asyncio.sleep(seconds)
    return work_between(*await counts_since(before, url, key))
