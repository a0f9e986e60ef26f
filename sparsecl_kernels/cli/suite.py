"""`sparsecl suite`."""

from itertools import product
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .options import usable_device
from .run import Assignments, Data, Device, Scenario, Seed, Tasks, assigned, default_folder


def suite(
    methods: Annotated[list[str] | None, Argument(metavar="[METHOD]...", help="By default, all.")] = None,
    scenario: Scenario = None,
    tasks: Tasks = None,
    data: Data = None,
    seed: Seed = 0,
    device: Device = "cpu",
    out: Annotated[Path | None, Option(help="Where to write. By default, a new folder in ./runs.")] = None,
    assignments: Assignments = None,
) -> None:
    """Run each method on the kernels and on plain PyTorch: accuracy, time and memory side by side."""
    from ..benchmarks.environment import summarise_hardware
    from ..benchmarks.suite import SIDES, against_dense, comparison, run_side
    from ..experiments.folder import RunFolder
    from ..experiments.learner import parse_settings
    from ..experiments.learners import METHODS, learner_class
    from ..experiments.runner import Request
    from .terminal import console, with_progress

    hardware, settings = summarise_hardware(usable_device(device)), assigned(assignments)
    methods = methods or [name for name in METHODS if learner_class(name).suits(scenario, tasks)]
    out, runs = out or default_folder("suite"), list(product(dict.fromkeys(methods), SIDES))
    if (out / "suite.json").exists():
        raise ValueError(f"{out} already holds a suite's results; pass another --out")
    for method, _ in runs:
        parse_settings(learner_class(method).Settings, settings)

    results: dict[str, dict[str, Any]] = {}
    try:
        for method, side in with_progress(runs, " on ".join):
            result = run_side(Request(method, scenario, tasks, data, seed, device, settings), side, out)
            results.setdefault(method, {})[side] = result
            RunFolder(out).write_json("suite.json", {"hardware": hardware, **results})
    finally:  # Ctrl-C still shows what was finished
        if results:
            console().print(
                hardware,
                comparison(results),
                *against_dense(results),
                f"Wrote {out / 'suite.json'}",
                sep="\n",
            )
