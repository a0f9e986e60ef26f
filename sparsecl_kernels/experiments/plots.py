"""The picture of a run."""

from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter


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
