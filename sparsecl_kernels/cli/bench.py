"""`sparsecl bench`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from .options import prepare_output, prepare_plot, usable_device


def bench(
    queries: Annotated[
        list[str] | None,
        Argument(metavar="[CASE]...", help='A family, or words of a label, as in "sparse 4096->4096".'),
    ] = None,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu",
    smtx: Annotated[
        Path | None, Option(help="Time real patterns: an .smtx file, or a folder of them.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="Add the slow and memory-hungry cases.")] = False,
    list_only: Annotated[bool, Option("--list", help="Name the cases and run nothing.")] = False,
    seconds: Annotated[float, Option(min=0, help="How long to time each case.")] = 0.5,
    json_file: Annotated[Path | None, Option("--json", help="Write the results here.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the speed-ups here (.png, .svg or .pdf).")] = None,
) -> None:
    """Check, then time, each kernel beside plain PyTorch."""
    from ..benchmarks.cases import CASES
    from ..benchmarks.report import Report
    from ..benchmarks.select import select_cases
    from ..benchmarks.smtx import pattern_cases
    from .terminal import console, with_progress

    where = usable_device(device)
    cases = (
        select_cases(CASES, queries or [], where.type, everything)
        if queries or everything or not smtx
        else []
    )
    if smtx is not None:
        cases += pattern_cases(smtx, where.type)
    if list_only:
        for case in cases:
            print(f"{case.family}: {case.label}")
        return
    prepare_output("--json", json_file)
    prepare_plot(plot)

    report = Report(where)
    try:
        for case in with_progress(cases, lambda case: f"{case.family}: {case.label}"):
            report.measure(case, seconds)
    finally:  # Ctrl-C still shows what was finished
        console().print(report)
    if json_file is not None:
        json_file.write_text(json.dumps(report.to_json(), indent=2) + "\n", encoding="utf-8")
    if plot is not None and report.results:
        from ..benchmarks.plots import plot_speedups

        plot_speedups(report, plot)
    if report.failures:
        raise typer.Exit(1)
