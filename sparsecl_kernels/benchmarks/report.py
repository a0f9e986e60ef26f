"""The results of a run of cases, as tables and as JSON."""

import gc
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any

import torch
from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Column, Table
from rich.text import Text

from ..runtime.units import format_bytes, format_number, format_seconds
from .case import Case, Result, describe_failure, measure
from .environment import describe_environment, summarise_hardware
from .matrices import FAMILY as PATTERNS


@dataclass
class Report:
    """Results, and the reason for each case that gave none. Print it with rich."""

    device: torch.device
    results: list[Result] = field(default_factory=list)
    failures: list[tuple[Case, str]] = field(default_factory=list)

    def measure(self, case: Case, budget: float) -> None:
        """Adds a case. One that is wrong or cannot run is noted, so that the others are not lost."""
        try:
            self.results.append(measure(case, self.device, budget))
        except (AssertionError, RuntimeError, OSError, ImportError, MemoryError) as error:
            self.failures.append((case, describe_failure(error)))
        gc.collect()

    def pattern_means(self) -> dict[str, float]:
        """The geometric mean of the speed-ups over each baseline, on the real patterns."""
        speedups = [result.speedups for result in self.results if result.case.family == PATTERNS]
        baselines = speedups[0] if speedups else ()
        return {
            baseline: statistics.geometric_mean(each[baseline].median for each in speedups)
            for baseline in baselines
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "environment": describe_environment(),
            "device": str(self.device),
            "results": [
                {
                    "family": result.case.family,
                    "label": result.case.label,
                    "seconds": dict(result.seconds),
                    "speedups": {baseline: asdict(speedup) for baseline, speedup in result.speedups.items()},
                    "bytes": dict(result.nbytes),
                }
                for result in self.results
            ],
            "pattern_means": self.pattern_means(),
            "failures": [
                {"family": case.family, "label": case.label, "reason": reason}
                for case, reason in self.failures
            ],
        }

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        yield Text(summarise_hardware(self.device))
        if self.results:
            yield self._speed_table()
            yield Text("Each case's fastest baseline comes first.")
        if any(result.nbytes for result in self.results):
            yield self._bytes_table()
        for case, reason in self.failures:
            yield Text(f"{case.family}: {case.label}: {reason}", style="red")
        yield Text(
            f"Cases checked and timed: {len(self.results)} of {len(self.results) + len(self.failures)}."
        )

    def _speed_table(self) -> Table:
        table = _table("ours", "baseline", "speed-up", "quartiles")
        for result in _under_headings(table, self.results):
            rows = [
                (
                    baseline,
                    f"{format_number(speedup.median)}x",
                    f"{format_number(speedup.low)}-{format_number(speedup.high)}",
                )
                for baseline, speedup in result.speedups.items()
            ]
            _add_rows(table, result.case.label, format_seconds(result.seconds["ours"]), rows)
        if means := self.pattern_means():
            rows = [(baseline, f"{format_number(mean)}x", "") for baseline, mean in means.items()]
            _add_rows(table, "geometric mean of the patterns", "", rows)
        return table

    def _bytes_table(self) -> Table:
        table = _table("our bytes", "baseline", "its bytes", "ours / its")
        for result in _under_headings(table, [result for result in self.results if result.nbytes]):
            ours = result.nbytes["ours"]
            rows = [
                (baseline, format_bytes(theirs), f"{ours / theirs:.1%}" if theirs else "")
                for baseline, theirs in result.nbytes.items()
                if baseline != "ours"
            ]
            _add_rows(table, result.case.label, format_bytes(ours), rows)
        return table


def _table(*headers: str) -> Table:
    columns = [
        Column(header, justify="left" if header == "baseline" else "right", no_wrap=True)
        for header in headers
    ]
    return Table(
        Column("case", overflow="fold"), *columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True
    )


def _under_headings(table: Table, results: Iterable[Result]) -> Iterator[Result]:
    for family, members in groupby(results, lambda result: result.case.family):
        if table.row_count:
            table.add_row()
        table.add_row(Text(family.upper(), style="bold"))
        yield from members


def _add_rows(table: Table, label: str, ours: str, rows: Iterable[tuple[str | Text, ...]]) -> None:
    """One line a baseline, inside one row, so that a long label wraps beside them."""
    cells = [Text("\n").join(map(Text.assemble, column)) for column in zip(*rows, strict=True)]
    table.add_row(Text(label), ours, *cells)
