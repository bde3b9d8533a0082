"""A benchmark's result: ours over theirs, for each round."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from tempfile import TemporaryFile


@dataclass
class Figure:
    name: str
    unit: str
    ours: Sequence[float]
    theirs: Sequence[float]
    """What ours is held against: a peer, a baseline or a limit."""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def met(self) -> bool:
        ratio = median(self.ratios)
        return ratio >= self.at_least if self.at_least is not None else ratio <= (self.at_most or 0)

    def row(self) -> str:
        ratios = self.ratios
        target = f"≥ {self.at_least:g}" if self.at_least else f"≤ {self.at_most:g}"
        cells = [
            self.name,
            *(f"{_short(median(values))} {self.unit}".strip() for values in (self.ours, self.theirs)),
            f"{_short(median(ratios))} ({_short(min(ratios))} to {_short(max(ratios))})",
            target if self.met else f"{target}, **missed**",
        ]
        return f"| {' | '.join(cells)} |"


HEADER = "| Work | Ours | Against | Ratio (range) | Target |\n|---|---|---|---|---|"


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def run_program(module: str, python: str = sys.executable) -> dict[str, float]:
    """What it passed to `load.report`. Nothing that it started outlives it."""
    with TemporaryFile("w+") as output:
        process = subprocess.Popen(
            [python, "-m", module], stdout=output, stderr=output, start_new_session=True
        )
        try:
            status = process.wait(900)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        lines = output.readlines()
    if status:
        raise RuntimeError(f"{module} exited with {status}:\n{''.join(lines[-40:])}")
    reports = (json.loads(line[8:]) for line in lines if line.startswith("FIGURES "))
    return {name: value for report in reports for name, value in report.items()}
