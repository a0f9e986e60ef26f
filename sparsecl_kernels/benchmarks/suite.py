"""Each method on the kernels and in plain PyTorch."""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from ..experiments.learners import learner_class
from ..experiments.runner import Request, Run
from ..runtime.units import format_bytes, format_number, format_seconds

SIDES = "kernels", "plain"
_COSTS = {
    "training": ("train_seconds", format_seconds),
    "with testing": ("seconds", format_seconds),
    "peak memory": ("peak_bytes", format_bytes),
    "stored": ("stored_bytes", format_bytes),
}

Result = dict[str, Any]


def run_side(request: Request, side: str, out: Path) -> Result:
    """In a process of its own, so that the peak memory is that side's alone."""
    settings = {**learner_class(request.method).comparable_settings, **request.settings}
    request = replace(request, settings=settings, plain=side == "plain")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_finish, request, out / f"{request.method}-{side}").result()


def _finish(request: Request, out: Path) -> Result:
    import_module("torch._dynamo")  # torch's optimisers load it at first use, which takes a second
    return Run(request, out).finish()


def comparison(results: dict[str, dict[str, Result]]) -> Table:
    """From results by method and side. A ratio is plain PyTorch's cost over the kernels'."""
    table = Table("method", "", box=box.SIMPLE_HEAD)
    for heading in "accuracy", "forgetting", *_COSTS:
        table.add_column(heading, justify="right")
    for method, sides in results.items():
        for side, result in sides.items():
            costs = [show(result[key]) for key, show in _COSTS.values()]
            rates = f"{result['accuracy']:.2%}", f"{result['forgetting']:.2%}"
            table.add_row(method if side == SIDES[0] else "", side, *rates, *costs)
        if len(sides) == len(SIDES):
            ratios = [sides["plain"][key] / sides["kernels"][key] for key, _ in _COSTS.values()]
            table.add_row(
                "", "ratio", "", "", *(f"{format_number(each)}x" for each in ratios), end_section=True
            )
    return table


def against_dense(results: dict[str, dict[str, Result]]) -> list[Table]:
    """The pruned models on the kernels, if there are any. A ratio is the dense network's cost over theirs."""
    table = Table("against dense", box=box.SIMPLE_HEAD)
    for heading in "weights left", "inference", "size":
        table.add_column(heading, justify="right")
    for method, sides in results.items():
        if gains := sides[SIDES[0]].get("against_dense"):
            ratios = (f"{format_number(gains[key])}x" for key in ("speedup", "compression"))
            table.add_row(method, f"{gains['weights_left']:.1%}", *ratios)
    return [table] if table.row_count else []
