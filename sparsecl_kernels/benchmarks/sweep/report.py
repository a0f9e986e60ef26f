"""A sweep's outcomes, worst first, as tables and as JSON."""

import statistics
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Column, Table
from rich.text import Text

from ...runtime.units import format_number, format_seconds
from ..environment import describe_environment, summarise_hardware
from .processes import Avx2Process
from .trial import SMALL_CALL, Outcome, Trial


@dataclass
class SweepReport:
    """Print it with rich."""

    seed: int
    device: torch.device
    results: list[Outcome] = field(default_factory=list)
    failures: list[Outcome] = field(default_factory=list)
    import_seconds: float | None = None

    def measure(self, trials: Iterable[Trial], budget: float) -> None:
        with closing(Avx2Process()) as avx2:
            for trial in trials:
                outcome = avx2.run(trial, budget) if trial.draw()[0].avx2 else trial.run(budget)
                (self.failures if outcome.failure else self.results).append(outcome)

    def worst_first(self) -> list[Outcome]:
        return sorted(self.results, key=lambda outcome: outcome.speedup)

    def to_json(self) -> dict[str, Any]:
        return {
            "environment": describe_environment(),
            "device": str(self.device),
            "seed": self.seed,
            "import_seconds": self.import_seconds,
            "results": [asdict(outcome) for outcome in self.worst_first()],
            "failures": [
                {"family": each.family, "label": each.label, "reason": each.failure} for each in self.failures
            ],
        }

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        yield Text(f"Seed {self.seed}: {summarise_hardware(self.device)}")
        if self.results:
            yield self._cases_table()
            yield self._summary_table()
        for each in self.failures:
            yield Text(f"{each.label}: {each.failure}", style="red")
        yield Text(
            f"Cases checked and timed: {len(self.results)} of {len(self.results) + len(self.failures)}."
        )

    def _cases_table(self) -> Table:
        cases = _table("case", "ours", "best baseline", "speed-up", "two threads")
        for outcome in self.worst_first():
            speedup = Text(f"{format_number(outcome.speedup)}x", "green" if outcome.speedup >= 1 else "red")
            threads = f"{format_number(outcome.two_threads)}x one" if outcome.two_threads else ""
            cases.add_row(
                outcome.label, format_seconds(outcome.seconds["ours"]), outcome.best, speedup, threads
            )
        return cases

    def _summary_table(self) -> Table:
        summary = _table("the best baseline takes", "cases", "slower", "worst", "geometric mean")
        for name, large in ("over 100 us", True), ("less", False):
            ratios = [
                each.speedup for each in self.results if (each.seconds[each.best] > SMALL_CALL) is large
            ]
            if ratios:
                figures = (
                    f"{format_number(each)}x" for each in (min(ratios), statistics.geometric_mean(ratios))
                )
                summary.add_row(name, str(len(ratios)), str(sum(each < 1 for each in ratios)), *figures)
        return summary


def _table(first: str, *others: str) -> Table:
    columns = (Column(header, justify="right", no_wrap=True) for header in others)
    return Table(
        Column(first, overflow="fold"), *columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True
    )
