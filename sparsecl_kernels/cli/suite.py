"""`sparsecl suite`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .options import usable_device
from .run import Assignments, Data, Device, Model, Scenario, Seed, Tasks, assigned, default_folder


def suite(
    methods: Annotated[
        list[str] | None,
        Argument(
            metavar="[METHOD]...",
            help="By default, all that suit the options; those that meta-learn only with their --scenario.",
        ),
    ] = None,
    scenario: Scenario = None,
    tasks: Tasks = None,
    data: Data = None,
    seed: Seed = 0,
    device: Device = "cpu",
    out: Annotated[Path | None, Option(help="Where to write. By default, a new folder in ./runs.")] = None,
    assignments: Assignments = None,
    model: Model = None,
) -> None:
    """Run each method on the kernels and on plain PyTorch: accuracy, time and memory side by side."""
    from ..benchmarks.environment import summarise_hardware
    from ..benchmarks.suite import against_dense, comparison, details, run_side, sides_of, usual_methods
    from ..experiments.learners import learner_class
    from ..experiments.learners.bases.learner import parse_settings
    from ..experiments.run.folder import RunFolder
    from ..experiments.run.plots import plot_suite
    from ..experiments.run.runner import Request
    from .terminal import console, with_progress

    hardware, settings = summarise_hardware(usable_device(device)), assigned(assignments, model)
    out = out or default_folder("suite")
    if (out / "suite.json").exists():
        raise ValueError(f"{out} already holds a suite's results; pass another --out")
    chosen = dict.fromkeys(methods or usual_methods(scenario, tasks, settings))
    for method in chosen if methods else ():
        parse_settings(learner_class(method).Settings, settings)
    runs = [(method, side) for method in chosen for side in sides_of(method, device)]

    results: dict[str, dict[str, Any]] = {}
    refusals: dict[str, str] = {}
    try:
        for method, side in with_progress(runs, " on ".join):
            if method in refusals:
                continue
            try:
                result = run_side(Request(method, scenario, tasks, data, seed, device, settings), side, out)
            except ValueError as mistake:  # options that suit one method may not suit the next
                if methods or not results:
                    raise
                refusals[method] = str(mistake)
            else:
                results.setdefault(method, {})[side] = result
                RunFolder(out).write_json("suite.json", {"hardware": hardware, **results})
    finally:  # Ctrl-C still shows what was finished
        if results:
            plot_suite(results, out / "suite.png")
            tables = *comparison(results), *details(results), *against_dense(results)
            notes = (f"{method} did not finish: {reason}" for method, reason in refusals.items())
            read = {note: None for each in results.values() for note in each["kernels"]["data_notes"]}
            console().print(hardware, *read, *tables, *notes, sep="\n")
            print(f"Wrote {out / 'suite.json'}")  # the console would break a long path in two
