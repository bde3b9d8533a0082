"""A sweep's results for people: a table, advice and a plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.table import Table

from omnistage.bench.findings import Level

_LATENCIES = {"firstTextSeconds": "first text", "firstAudioSeconds": "first audio"}


def table(levels: Sequence[Level]) -> Table:
    fields = [field for field in _LATENCIES if any(level[field] for level in levels)]
    result = Table(box=SIMPLE_HEAD, padding=0)
    latencies = (f"{_LATENCIES[field]}, ms\np50/p90/p99" for field in fields)
    for title in ("clients", "req/s", "tokens/s", *latencies, "gaps", "errors"):
        result.add_column(f" {title}", justify="right", overflow="fold")
    for level in levels:
        result.add_row(
            str(level["concurrency"]),
            f"{level['requestsPerSecond']:.2f}",
            f"{level['tokensPerSecond']:.0f}",
            *("/".join(f"{1000 * value:.0f}" for value in (level[field] or {}).values()) for field in fields),
            str(level["underruns"]),
            str(sum(level["errors"].values())),
        )
    return result


def in_words(advice: Mapping[str, Any] | None) -> str:
    if advice is None:
        return "No bottleneck can be named: the gateway's /metrics counted no finished request."
    stage, depth = advice["bottleneck"], advice["targetQueueDepth"]
    if not advice["saturated"]:
        return f"Most time goes to stage {stage!r}. Throughput was still rising: try more clients."
    return (
        f"The bottleneck is stage {stage!r}, and more than {advice['kneeConcurrency']} at once gain little. "
        f"Suggested for it: autoscaling.targetQueueDepth: {depth}"
    )


def plot(levels: Sequence[Level], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    rate, latency = figure.subplots(1, 2)
    clients = [level["concurrency"] for level in levels]
    rate.plot(clients, [level["requestsPerSecond"] for level in levels], "o-")
    for colour, (field, name) in enumerate(_LATENCIES.items()):
        if known := [level for level in levels if level[field]]:
            for rank, style in (("p50", "o-"), ("p99", "x--")):
                points = [level["concurrency"] for level in known], [level[field][rank] for level in known]
                latency.plot(*points, style, color=f"C{colour}", label=f"{name}, {rank}")
            latency.legend()
    for axes, label in ((rate, "requests a second"), (latency, "seconds")):
        axes.set_xscale("log", base=2)
        axes.set_xticks(clients, map(str, clients))
        axes.set(xlabel="clients at once", ylabel=label, ylim=(0, None))
    figure.savefig(path)
