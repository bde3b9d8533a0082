"""The figures as one picture: how far each is from its target."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure as Canvas

from benchmarks.figures import Figure

_WIDEST = 16


def plot(figures: Sequence[Figure], path: Path) -> None:
    canvas = Canvas(figsize=(9, 0.27 * len(figures) + 1), layout="constrained")
    axes = canvas.subplots()
    for row, figure in enumerate(figures):
        margins = [min(_WIDEST, max(1 / _WIDEST, _margin(figure, ratio))) for ratio in figure.ratios]
        colour = "#1a7f5a" if figure.met else "#c2410c"
        axes.plot([min(margins), max(margins)], [row, row], color=colour, linewidth=1.5)
        axes.plot(median(margins), row, "o" if figure.met else "X", color=colour)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xticks([0.25, 0.5, 1, 2, 4, 8, _WIDEST], ["¼", "½", "target", "2", "4", "8", f"≥ {_WIDEST}"])
    axes.set_yticks(range(len(figures)), [figure.name.replace("`", "") for figure in figures], fontsize=8)
    axes.set_xlabel("times better than the target (median and range of the rounds)")
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    canvas.savefig(path, dpi=100)


def _margin(figure: Figure, ratio: float) -> float:
    if figure.at_least is not None:
        return ratio / figure.at_least
    return (figure.at_most or 0) / ratio if ratio else _WIDEST if figure.at_most else 1
