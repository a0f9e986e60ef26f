"""Each method on the kernels and in plain PyTorch."""

from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import fields, replace
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.table import Table

from ..baselines.onednn import OnOneDNN
from ..experiments.learners import METHODS, learner_class
from ..experiments.learners.bases.learner import Learner
from ..experiments.run.metrics import by_setting, over_best
from ..experiments.run.runner import Request, Run
from ..ops.dense.libraries import has_onednn
from ..runtime.units import format_bytes, format_number, format_seconds

SIDES = "kernels", "plain", "oneDNN"  # the last is plain PyTorch with its dense products on that library
_COSTS = {
    "training": ("train_seconds", format_seconds),
    "with testing": ("seconds", format_seconds),
    "peak memory": ("peak_bytes", format_bytes),
    "stored": ("stored_bytes", format_bytes),
}
_DETAILS = {
    "training step": ("step_seconds", format_seconds),
    "inference on one task": ("inference_seconds", format_seconds),
    "masks": ("mask_bytes", format_bytes),
}

Result = dict[str, Any]
Results = dict[str, dict[str, Result]]  # by method, then side


def usual_methods(scenario: str | None, tasks: int | None, settings: Mapping[str, str]) -> list[str]:
    """For a suite that names none. Those that pre-train for up to an hour join only on their own scenario."""
    kinds = {name: learner_class(name) for name in METHODS}
    suited = [name for name, kind in kinds.items() if scenario in kind.only_scenarios] or [
        name
        for name, kind in kinds.items()
        if not (kind.only_scenarios and scenario) and kind.pretrain is Learner.pretrain
        if tasks in (None, 1) or not kind.single_task
        if "model" not in settings or learner_class(name, plain=True).takes_model
    ]
    chosen = [
        name for name in suited if settings.keys() <= {each.name for each in fields(kinds[name].Settings)}
    ]
    if not chosen:
        raise ValueError(f"no method of this suite has the settings {', '.join(settings)}")
    return chosen


def sides_of(method: str, device: str) -> tuple[str, ...]:
    """A method that has no use for the kernels is its own baseline, and runs once."""
    if learner_class(method) is learner_class(method, plain=True):
        return SIDES[:1]
    return SIDES if torch.device(device).type == "cpu" and has_onednn() else SIDES[:2]


def run_side(request: Request, side: str, out: Path) -> Result:
    """In a process of its own, so that the peak memory is that side's alone."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(finish_side, request, side, out).result()


def finish_side(request: Request, side: str, out: Path) -> Result:
    import_module("torch._dynamo")  # torch's optimisers load it at first use, which takes a second
    run = Run(replace(request, plain=side != "kernels"), out / f"{request.method}-{side}")
    with OnOneDNN() if side == "oneDNN" else nullcontext():
        return run.finish()


def comparison(results: Results) -> list[Table]:
    """A table for each scenario. A ratio is the best baseline's cost over the kernels'."""
    tables = []
    for scenario, group in by_setting(results).items():
        table = _table("accuracy", "forgetting", *_COSTS, title=scenario)
        for method, sides in group.items():
            rates = {
                side: [f"{each['accuracy']:.2%}", f"{each['forgetting']:.2%}"] for side, each in sides.items()
            }
            _add_costs(table, method, sides, _COSTS, rates)
        tables.append(table)
    return tables


def details(results: Results) -> list[Table]:
    """Of the methods that time their steps and their inference, if there are any."""
    table = _table(*_DETAILS)
    for method, sides in results.items():
        if "step_seconds" in sides[SIDES[0]]:
            _add_costs(table, method, sides, _DETAILS, {side: [] for side in sides})
    return [table] if table.row_count else []


def _table(*headings: str, title: str | None = None) -> Table:
    table = Table("method", "", box=box.SIMPLE_HEAD, title=title, title_justify="left")
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


def _add_costs(
    table: Table, method: str, sides: dict[str, Result], costs: dict[str, Any], before: dict[str, list[str]]
) -> None:
    rows = [
        [side, *before[side], *(show(result[key]) if key in result else "" for key, show in costs.values())]
        for side, result in sides.items()
    ]
    if len(sides) > 1:
        ours = sides[SIDES[0]]
        ratios = [
            f"{format_number(over_best(sides, key))}x" if key in ours else "" for key, _ in costs.values()
        ]
        rows.insert(0, ["over best", *[""] * len(before[SIDES[0]]), *ratios])
    for place, row in enumerate(rows):
        table.add_row("" if place else method, *row)
    table.add_section()


def against_dense(results: Results) -> list[Table]:
    """The pruned models on the kernels, if there are any. A ratio is the dense network's cost over theirs."""
    table = Table("against dense", box=box.SIMPLE_HEAD)
    for heading in "weights left", "inference", "size":
        table.add_column(heading, justify="right")
    for method, sides in results.items():
        if gains := sides[SIDES[0]].get("against_dense"):
            ratios = (f"{format_number(gains[key])}x" for key in ("speedup", "compression"))
            table.add_row(method, f"{gains['weights_left']:.1%}", *ratios)
    return [table] if table.row_count else []
