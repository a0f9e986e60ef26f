"""Plots of benchmark results."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ..runtime.units import format_number
from .environment import summarise_hardware
from .report import Report

_FASTER, _SLOWER, _MISSED = "#2a7ab0", "#8c8c8c", "#d1603d"
_STYLE = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


@rc_context(_STYLE)
def plot_speedups(report: Report, path: Path) -> None:
    """A bar for each case and rival, from 1x on a logarithmic axis."""
    bars = [
        (result.case, rival, speedup)
        for result in report.results
        for rival, speedup in result.speedups.items()
    ]
    figure = Figure(figsize=(6, 0.6 + 0.2 * len(bars)))
    axes = figure.subplots()
    labels = []
    for row, (case, rival, speedup) in enumerate(bars):
        target = case.targets.get(rival, 0)
        colour = _MISSED if speedup.median < target else _FASTER if speedup.median >= 1 else _SLOWER
        axes.barh(row, speedup.median - 1, left=1, height=0.7, color=colour)
        axes.plot([speedup.low, speedup.high], [row, row], color="black", linewidth=0.8)
        if target:
            axes.plot(target, row, "d", markersize=4, markerfacecolor="white", markeredgecolor="black")
        end = max(speedup.high, target, 1) * 1.07
        axes.text(end, row, f"{format_number(speedup.median)}x {rival}", va="center", fontsize=8)
        first = row == 0 or bars[row - 1][0] is not case
        labels.append(f"{case.family}: {case.label}" if first else "")
    axes.set_xscale("log")
    axes.set_xlim(min(0.9, axes.get_xlim()[0]), 2.5 * axes.get_xlim()[1])
    _plain_logarithmic(axes.xaxis, "x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(bars)), labels)
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(len(bars) - 0.3, -0.7)
    axes.set_xlabel("speed-up over the rival named (line: quartiles; diamond: target; orange: missed)")
    axes.set_title(summarise_hardware(report.device), fontsize=9)
    figure.savefig(path, dpi=130, bbox_inches="tight")


def _plain_logarithmic(axis: Axis, unit: str = "") -> None:
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}{unit}"))
    axis.set_minor_formatter(NullFormatter())
    axis.grid(color="#e4e4e4")
    axis.axes.set_axisbelow(True)
