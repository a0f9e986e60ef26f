"""The pictures of a run and of a suite."""

from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ...runtime.units import format_number
from .metrics import by_setting, over_best


def plot_run(result: dict[str, Any], path: Path) -> None:
    """The mean accuracy as tasks are added, and each task's own, when it was learned and at the end."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    mean, each = figure.subplots(1, 2, sharey=True)
    matrix, numbers = result["accuracy_matrix"], range(1, result["tasks"] + 1)
    mean.plot(list(map(len, matrix)), list(map(fmean, matrix)), "o-", color="#2a7ab0", markersize=4)
    mean.set(xlabel="tasks learned", ylabel="accuracy", title="mean over the tasks so far")
    size = 4 if len(numbers) <= 100 else 1.2
    each.plot(
        numbers,
        result["accuracy_when_learned"],
        "o",
        color="#c4c4c4",
        markersize=2 * size,
        label="when learned",
    )
    each.plot(numbers, matrix[-1], "o", color="#2a7ab0", markersize=size, label="at the end")
    each.set(xlabel="task", title="each task")
    each.legend(loc="lower left", frameon=False, markerscale=4 / size)
    for axes in mean, each:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#ececec")
    figure.suptitle(f"{result['method']} on {result['scenario']}: {result['accuracy']:.2%}")
    figure.savefig(path, dpi=110)


def plot_suite(results: dict[str, dict[str, Any]], path: Path) -> None:
    """From results by method and side: a row a method, under its scenario."""
    groups = by_setting(results)
    figure = Figure(figsize=(9, 0.9 + 0.24 * (len(results) + len(groups))), layout="constrained")
    panels = accuracy, forgetting, speed = figure.subplots(1, 3, sharey=True, width_ratios=(3, 2, 2))
    rows: list[int] = []
    labels = []
    for setting, group in groups.items():
        row = rows[-1] + 1 if rows else 0
        accuracy.text(
            0.01, row, setting, va="center", weight="bold", size=8, transform=accuracy.get_yaxis_transform()
        )
        for place, (method, sides) in enumerate(group.items(), row + 1):
            rows.append(place)
            labels.append(method)
            ours = sides["kernels"]
            for axes, key in (accuracy, "accuracy"), (forgetting, "forgetting"):
                _bar(axes, place, ours[key], f"{ours[key]:.1%}")
            if len(sides) > 1:
                ratio = over_best(sides, "train_seconds")
                _bar(speed, place, ratio, f"{format_number(ratio)}x")
    accuracy.set(title="accuracy", xlim=(0, 1.17), xticks=(0, 0.5, 1), ylim=(rows[-1] + 0.7, -0.7))
    accuracy.set_yticks(rows, labels)
    forgetting.set(title="forgetting", xmargin=0.3)
    speed.set(title="training, over the best baseline", xmargin=0.3)
    speed.axvline(1, color="#8c8c8c", linewidth=0.8)
    forgetting.locator_params("x", nbins=4)
    for axes in accuracy, forgetting:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    for axes in panels:
        axes.title.set_size(10)
        axes.tick_params(left=False, labelsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _bar(axes: Axes, row: int, value: float, label: str) -> None:
    axes.barh(row, value, 0.7, color="#2a7ab0")
    axes.annotate(label, (max(value, 0), row), (3, 0), textcoords="offset points", va="center", size=8)
