"""A sweep's outcomes, worst first, as tables and as JSON."""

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
from . import table
from .processes import Avx2Process
from .table import Verdict
from .trial import Outcome, Trial


@dataclass
class SweepReport:
    """`others` are the verdicts that belong to no case. Print it with rich."""

    seed: int
    device: torch.device
    results: list[Outcome] = field(default_factory=list)
    failures: list[Outcome] = field(default_factory=list)
    others: list[Verdict] = field(default_factory=list)

    def measure(self, trials: Iterable[Trial], budget: float) -> None:
        with closing(Avx2Process()) as avx2:
            for trial in trials:
                outcome = avx2.run(trial, budget) if trial.draw()[0].avx2 else trial.run(budget)
                (self.failures if outcome.failure else self.results).append(outcome)

    def worst_first(self) -> list[Outcome]:
        return sorted(self.results, key=lambda outcome: _worst(outcome.verdicts).margin)

    def rows(self) -> dict[str, list[Verdict]]:
        """The verdicts under each row of the table that has any."""
        verdicts = [verdict for outcome in self.results for verdict in outcome.verdicts] + self.others
        if tenths := [each for each in verdicts if each.row == table.AT_A_TENTH]:
            verdicts.append(table.mean_at_a_tenth(tenths))
        rows = {row: [verdict for verdict in verdicts if verdict.row == row] for row in table.ROWS}
        return {row: members for row, members in rows.items() if members}

    def to_json(self) -> dict[str, Any]:
        return {
            "environment": describe_environment(),
            "device": str(self.device),
            "seed": self.seed,
            "rows": [
                {"row": row, "cases": len(verdicts), "met": _met(verdicts), "worst": _worst(verdicts).figure}
                for row, verdicts in self.rows().items()
            ],
            "results": [asdict(outcome) for outcome in self.worst_first()],
            "failures": [
                {"family": each.family, "label": each.label, "reason": each.failure} for each in self.failures
            ],
        }

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        yield Text(f"Seed {self.seed}: {summarise_hardware(self.device)}")
        if self.results:
            yield self._cases_table()
            yield self._rows_table()
        for each in self.failures:
            yield Text(f"{each.label}: {each.failure}", style="red")
        yield Text(
            f"Cases checked and timed: {len(self.results)} of {len(self.results) + len(self.failures)}."
        )

    def _cases_table(self) -> Table:
        cases = _table("case", "ours", "best rival", "margin", "because")
        for outcome in self.worst_first():
            worst = _worst(outcome.verdicts)
            shown = [each for each in outcome.verdicts if each.margin < 1] or [worst]
            cases.add_row(
                outcome.label,
                format_seconds(outcome.seconds["ours"]),
                f"{format_number(outcome.speedup)}x",
                _margin(worst),
                "\n".join(each.figure for each in shown),
            )
        return cases

    def _rows_table(self) -> Table:
        rows = _table("target (on AVX2, 75% of a ratio to a rival)", "met", "margin", "worst")
        for row, verdicts in self.rows().items():
            worst = _worst(verdicts)
            rows.add_row(row, f"{_met(verdicts)} of {len(verdicts)}", _margin(worst), worst.figure)
        return rows


def _table(first: str, *others: str) -> Table:
    columns = (Column(header, justify="right", no_wrap=True) for header in others)
    return Table(
        Column(first, overflow="fold"), *columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True
    )


def _worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=lambda verdict: verdict.margin)


def _met(verdicts: Iterable[Verdict]) -> int:
    return sum(verdict.margin >= 1 for verdict in verdicts)


def _margin(verdict: Verdict) -> Text:
    margin = format_number(verdict.margin)
    return Text(margin, "green") if verdict.margin >= 1 else Text(f"MISS {margin}", "red")
