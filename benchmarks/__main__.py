"""Runs suites and prints their table. A suite's latest figures are kept, and the plot shows all that are."""

import json
from dataclasses import asdict
from importlib import import_module

import click

from benchmarks.direct import ROOT
from benchmarks.figures import HEADER, Figure
from benchmarks.plot import plot

SUITES = ("relay", "tensors", "one_stage", "voice", "pause", "prefix", "growth", "fairness", "idle", "reload")
RESULTS = ROOT / ".cache" / "bench"


@click.command(help=__doc__)
@click.argument("suites", nargs=-1, type=click.Choice(SUITES))
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
def main(suites: tuple[str, ...], rounds: int) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    print(HEADER, flush=True)
    for suite in suites or SUITES:
        figures = list(import_module(f"benchmarks.suites.{suite}").measure(rounds))
        print(*(figure.row() for figure in figures), sep="\n", flush=True)
        (RESULTS / f"{suite}.json").write_text(json.dumps([asdict(figure) for figure in figures]))
    files = [file for suite in SUITES if (file := RESULTS / f"{suite}.json").exists()]
    plot(
        [Figure(**fields) for file in files for fields in json.loads(file.read_text())],
        RESULTS / "performance.png",
    )


if __name__ == "__main__":
    main()
