"""Accuracy over a run, and what follows from it."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from torch import Tensor

_ALL_ROWS = 20
_MILESTONES = (10, 50, 100, 250, 500, 1000)


def tested_after(number: int, tasks: int) -> range:
    """The tasks that are tested after this one. Always testing all would take quadratic time."""
    learned = number + 1
    everything = tasks <= _ALL_ROWS or learned == tasks or learned in _MILESTONES
    return range(0 if everything else number, learned)


def setting_of(result: dict[str, Any]) -> str:
    """What two runs must share for their accuracies to compare."""
    if result["tasks"] == 1:
        return f"{result['scenario']}, 1 task"
    given = "given" if result["task_given"] else "not given"
    return f"{result['scenario']}, {result['tasks']} tasks, the task {given}"


def by_setting(results: dict[str, dict[str, Any]]) -> dict[str, dict[str, dict[str, Any]]]:
    """Groups a suite's results, which are by method and then side."""
    groups: dict[str, dict[str, Any]] = {}
    for method, sides in results.items():
        groups.setdefault(setting_of(sides["kernels"]), {})[method] = sides
    return groups


def over_best(sides: dict[str, dict[str, Any]], cost: str) -> float:
    """The least that any baseline of a suite spent, over what the kernels did."""
    return min(each[cost] for side, each in sides.items() if side != "kernels") / sides["kernels"][cost]


@dataclass
class History:
    """A row for each task learned, with the accuracy on each of the tasks `tested_after` it."""

    rows: list[list[float]] = field(default_factory=list)
    wrong_task: float = 0.0  # in the latest row
    seconds: float = 0.0
    train_seconds: float = 0.0
    peak_bytes: int = 0

    def add(self, scores: Tensor, costs: Tensor) -> None:
        """`scores` has accuracies and shares given the wrong task; `costs` two times and the peak memory."""
        seconds, train_seconds, peak_bytes = costs.tolist()
        self.rows.append(scores[0].tolist())
        self.wrong_task = fmean(scores[1].tolist())
        self.seconds += seconds
        self.train_seconds += train_seconds
        self.peak_bytes = max(self.peak_bytes, int(peak_bytes))

    def summary(self) -> dict[str, Any]:
        *earlier, last = self.rows
        learned = [row[-1] for row in self.rows]
        matrix = {number + 1: row for number, row in enumerate(self.rows) if len(row) == number + 1}
        best = [
            max([learned[task], *(row[task] for row in matrix.values() if task < len(row) < len(last))])
            for task in range(len(earlier))
        ]
        return {
            "accuracy": fmean(last),
            "forgetting": fmean([peak - end for peak, end in zip(best, last, strict=False)] or [0]),
            "backward_transfer": fmean(
                [end - start for start, end in zip(learned[:-1], last, strict=False)] or [0]
            ),
            "wrong_task": self.wrong_task,
            "seconds": self.seconds,
            "train_seconds": self.train_seconds,
            "peak_bytes": self.peak_bytes,
            "accuracy_when_learned": learned,
            "accuracy_matrix": list(matrix.values()),
        }
