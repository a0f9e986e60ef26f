"""`sparsecl bench`."""

import json
import signal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from .bench_models import chosen_subjects, race_models
from .options import prepare_output, prepare_plot, usable_device

if TYPE_CHECKING:
    from ..benchmarks.sweep.trial import Trial


def bench(
    queries: Annotated[
        list[str] | None,
        Argument(metavar="[CASE]...", help='A family, or words of a label, as in "sparse 4096->4096".'),
    ] = None,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu",
    smtx: Annotated[
        Path | None,
        Option("--matrices", "--smtx", help="Time real patterns: an .smtx, .mtx or .npz file, or a folder."),
    ] = None,
    everything: Annotated[bool, Option("--all", help="Add the slow and memory-hungry cases.")] = False,
    list_only: Annotated[bool, Option("--list", help="Name the cases and run nothing.")] = False,
    seconds: Annotated[
        float | None, Option(min=0, help="How long to time each case: 0.5, 0.03 in a sweep, 1.5 for a model.")
    ] = None,
    sweep: Annotated[int | None, Option(metavar="SEED", help="Draw cases afresh for every op.")] = None,
    count: Annotated[int, Option(min=1, help="How many cases a sweep draws.")] = 100,
    without: Annotated[
        list[str] | None,
        Option(metavar="WORD", help="Leave out drawn cases or engines with this word, such as avx2 or onnx."),
    ] = None,
    scale: Annotated[float, Option(min=0.2, help="Multiplies the bound on a drawn case's size.")] = 1,
    json_file: Annotated[Path | None, Option("--json", help="Write the results here.")] = None,
    model: Annotated[
        Path | None, Option(help="For `models`: a pruned or compressed folder, raced against --dense.")
    ] = None,
    dense: Annotated[str | None, Option(help="For `models`: a dense Hugging Face name or folder.")] = None,
    data: Annotated[
        Path | None,
        Option(help="For `models`: lines of text, each with a tab and a label, or a folder of images."),
    ] = None,
    cache: Annotated[
        Path | None, Option(help="For `models`: where the other engines' models are kept.")
    ] = None,
    plot: Annotated[Path | None, Option(help="Draw the speed-ups here (.png, .svg or .pdf).")] = None,
) -> None:
    """Check, then time, each kernel beside plain PyTorch.

    `sparsecl bench models [NAME]...` races whole models against OpenVINO and ONNX Runtime, where installed.
    """
    from ..benchmarks.cases import CASES
    from ..benchmarks.matrices import pattern_cases
    from ..benchmarks.report import Report
    from ..benchmarks.select import select_cases
    from .terminal import console, with_progress

    where = usable_device(device)
    if queries and queries[0] == "models":
        if where.type != "cpu" or smtx or plot or sweep is not None:
            raise ValueError("`bench models` runs on the CPU, and takes none of --smtx, --plot and --sweep")
        subjects = chosen_subjects(queries[1:], model, dense, data)
        if list_only:
            print("\n".join(f"models: {subject.label}" for subject in subjects))
            return
        prepare_output("--json", json_file)
        race_models(
            subjects,
            without or [],
            cache,
            1.5 if seconds is None else seconds,
            partial(_write_json, json_file),
        )
        return
    if model or dense or data or cache:
        raise ValueError("--model, --dense, --data and --cache need `bench models`")
    if sweep is not None:
        from ..benchmarks.sweep.trial import choose_trials

        if smtx is not None or everything:
            raise ValueError("--sweep draws its own cases, so it takes neither --matrices (--smtx) nor --all")
        trials = choose_trials(sweep, where, queries or [], without or [], count, scale)
        if list_only:
            print("\n".join(f"{trial.family}: {trial.draw()[2]}" for trial in trials))
        else:
            _sweep(trials, 0.03 if seconds is None else seconds, not queries, json_file, plot)
        return
    if without or (count, scale) != (100, 1):
        raise ValueError("--count, --without and --scale need --sweep")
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
            report.measure(case, 0.5 if seconds is None else seconds)
    finally:  # Ctrl-C still shows what was finished
        console().print(report)
    _write_json(json_file, report.to_json())
    if plot is not None and report.results:
        from ..benchmarks.plots import plot_speedups

        plot_speedups(report, plot)
    if report.failures:
        raise typer.Exit(1)


def _sweep(
    trials: "list[Trial]", seconds: float, time_import: bool, json_file: Path | None, plot: Path | None
) -> None:
    from ..benchmarks.sweep.processes import import_seconds
    from ..benchmarks.sweep.report import SweepReport
    from .terminal import console, with_progress

    prepare_output("--json", json_file)
    prepare_plot(plot)
    report = SweepReport(trials[0].seed, trials[0].device)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report.measure(with_progress(trials, lambda trial: trial.draw()[2]), seconds)
        if time_import:
            report.import_seconds = import_seconds()
    finally:  # Ctrl-C, or a time limit, still gives what was finished
        signal.signal(signal.SIGTERM, previous)
        console(widest=190).print(report)
        _write_json(json_file, report.to_json())
    if plot is not None and report.results:
        from ..benchmarks.plots import plot_sweep

        plot_sweep(report, plot)
    if report.failures:
        raise typer.Exit(1)


def _write_json(path: Path | None, contents: object) -> None:
    if path is not None:
        path.write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")
