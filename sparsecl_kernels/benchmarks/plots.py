"""Plots of benchmark results."""

import statistics
import textwrap
from pathlib import Path
from typing import Any

import torch
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ..runtime.units import format_number
from .case import Result, Speedup
from .densities import Workload, break_even, savings, speedups
from .environment import summarise_hardware
from .report import Report
from .sweep.report import SweepReport
from .sweep.trial import SMALL_CALL

_FASTER, _SLOWER, _WARM = "#2a7ab0", "#8c8c8c", "#d1603d"
_LABEL_WIDTH = 60
STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


@rc_context(STYLE)
def plot_speedups(report: Report, path: Path) -> None:
    """A bar for each case and baseline, from 1x on a logarithmic axis."""
    figure = Figure()
    axes = figure.subplots()
    labels, top = {}, 0.0
    for result in report.results:
        lines = textwrap.wrap(f"{result.case.family}: {result.case.label}", _LABEL_WIDTH)
        height = max(len(result.speedups), 0.8 * len(lines)) + 0.4
        middle, top = top + height / 2, top + height
        labels[middle] = "\n".join(lines)
        for place, (baseline, speedup) in enumerate(result.speedups.items()):
            row = middle + place - (len(result.speedups) - 1) / 2
            _draw_bar(axes, row, baseline, speedup)
    figure.set_size_inches(6, 0.2 + 0.18 * top)
    figure.subplots_adjust(bottom=0, top=1)
    axes.set_xscale("log")
    axes.set_xlim(min(0.9, axes.get_xlim()[0]), 2.5 * axes.get_xlim()[1])
    _plain_logarithmic(axes.xaxis, "x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(list(labels), labels.values(), fontsize=8)
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(top, 0)
    axes.set_xlabel("speed-up over the baseline named (line: quartiles)")
    axes.set_title(summarise_hardware(report.device), fontsize=9)
    figure.savefig(path, dpi=130, bbox_inches="tight")


@rc_context(STYLE)
def plot_densities(
    workload: Workload, results: dict[float, Result], device: torch.device, path: Path
) -> None:
    """The gains in speed and in memory against density, each with its break-even point."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    speed, memory = figure.subplots(1, 2)
    spreads = [result.speedups[result.best] for result in results.values()]
    speed.fill_between(
        list(results),
        [each.low for each in spreads],
        [each.high for each in spreads],
        color=_FASTER,
        alpha=0.2,
        linewidth=0,
    )
    panels = (
        (speed, speedups(results), "throughput over the fastest dense (band: quartiles)"),
        (memory, savings(results), "dense bytes over sparse"),
    )
    for axes, gains, label in panels:
        axes.loglog(list(gains), list(gains.values()), "o-", color=_FASTER, markersize=4)
        axes.axhline(1, color="black", linewidth=0.8)
        if (density := break_even(gains)) not in (None, 1):
            axes.axvline(
                density, color=_WARM, linestyle="--", linewidth=1, label=f"break-even at {density:.2g}"
            )
            axes.legend(loc="best", framealpha=1, edgecolor="none")
        axes.set(xlabel="density", ylabel=label)
        _plain_logarithmic(axes.xaxis)
        _plain_logarithmic(axes.yaxis, "x")
    figure.suptitle(f"SparseLinear {workload}\n{summarise_hardware(device)}", fontsize=9)
    figure.savefig(path, dpi=130)


@rc_context(STYLE)
def plot_regions(
    workload: Workload, results: dict[tuple[int, float], Result], device: torch.device, path: Path
) -> None:
    """A map of the speed-up over the fastest dense layer, by batch and density."""
    batches, densities = (sorted(set(each)) for each in zip(*results, strict=True))
    gains = [
        [min(each.median for each in results[batch, density].speedups.values()) for density in densities]
        for batch in batches
    ]
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    stops = [(0, _WARM), (0.2, "#f8e3da"), (0.2, "#e9f2f8"), (1, _FASTER)]  # the step is at 1x
    colours = LinearSegmentedColormap.from_list("gain", stops, 250)
    axes.imshow(gains, colours, LogNorm(0.5, 16), aspect="auto", origin="lower")
    for row, line in enumerate(gains):
        for column, gain in enumerate(line):
            colour = "white" if gain > 8 else "black"
            axes.text(
                column, row, f"{format_number(gain)}x", ha="center", va="center", fontsize=8, color=colour
            )
    axes.set_xticks(range(len(densities)), [f"{density:.2g}" for density in densities])
    axes.set_yticks(range(len(batches)), map(str, batches))
    axes.set(xlabel="density (orange: dense is the better choice)", ylabel="batch")
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    title = f"SparseLinear {workload.describe()}: speed-up over the fastest dense layer"
    axes.set_title(f"{title}\n{summarise_hardware(device)}", fontsize=9)
    figure.savefig(path, dpi=130)


@rc_context(STYLE)
def plot_sweep(report: SweepReport, path: Path) -> None:
    """A panel a family: each case's speed-up over its best baseline, against that baseline's time."""
    families = sorted({outcome.family for outcome in report.results})
    columns = min(len(families), {5: 3, 6: 3, 9: 3, 10: 5}.get(len(families), 4))
    rows = -(-len(families) // columns)
    figure = Figure(figsize=(max(2.3 * columns, 7), 2.4 * rows + 0.9), layout="constrained")
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).flatten()
    for axes in panels[len(families) :]:
        axes.remove()
    for axes, family in zip(panels, families, strict=False):
        members = [outcome for outcome in report.results if outcome.family == family]
        for outcome in members:
            colour = _FASTER if outcome.speedup >= 1 else _SLOWER
            marker = "^" if "backward" in outcome.label else "o"
            axes.loglog(
                outcome.seconds[outcome.best] * 1e6,
                outcome.speedup,
                marker,
                color=colour,
                markersize=4,
                alpha=0.8,
                markeredgewidth=0,
            )
        mean = statistics.geometric_mean(outcome.speedup for outcome in members)
        axes.set_title(f"{family}: {format_number(mean)}x", fontsize=9)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.axvline(SMALL_CALL * 1e6, color=_SLOWER, linestyle=":", linewidth=0.8)
        _plain_logarithmic(axes.xaxis, subs=(1,))
        _plain_logarithmic(axes.yaxis, "x", subs=(1, 3))
    figure.supxlabel(
        "the best baseline's time in microseconds\n(triangle: with backward; grey: slower)",
        fontsize=9,
    )
    figure.supylabel("speed-up over the best baseline (titles: geometric mean)", fontsize=9)
    figure.suptitle(f"Sweep {report.seed}: {summarise_hardware(report.device)}", fontsize=9)
    figure.savefig(path, dpi=130)


def _draw_bar(axes: Axes, row: float, baseline: str, speedup: Speedup) -> None:
    colour = _FASTER if speedup.median >= 1 else _SLOWER
    axes.barh(row, speedup.median - 1, left=1, height=0.8, color=colour)
    axes.plot([speedup.low, speedup.high], [row, row], color="black", linewidth=0.8)
    end = max(speedup.high, 1) * 1.07
    axes.text(end, row, f"{format_number(speedup.median)}x {baseline}", va="center", fontsize=8)


def _plain_logarithmic(axis: Axis, unit: str = "", subs: tuple[int, ...] = (1, 2, 5)) -> None:
    axis.set_major_locator(LogLocator(subs=subs))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}{unit}"))
    axis.set_minor_formatter(NullFormatter())
    axis.grid(color="#e4e4e4")
    axis.axes.set_axisbelow(True)
