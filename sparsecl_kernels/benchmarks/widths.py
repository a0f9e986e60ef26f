"""A k-winners layer's time and memory against its width."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ..baselines.winners import encoder_matmul, stored_wide_in_chunks
from ..nn.wide import WideLinear
from ..profiling.profile import held_bytes
from ..runtime.memory import machine_bytes
from ..runtime.timer import Contender
from ..runtime.units import format_bytes, format_seconds
from .case import Case, Race, assert_matches, measure
from .cases.wide import random_winners, stored_synapses
from .environment import summarise_hardware
from .peaks import measure_peak
from .plots import STYLE

NARROWEST, K, FAN_OUT, BATCH = 1024, 256, 256, 32
_CPU = torch.device("cpu")
NAMES = {"ours": "WideLinear", "stored": "stored indices", "dense": "dense"}


@dataclass(frozen=True)
class Cost:
    seconds: float
    held_bytes: int
    peak_bytes: int


def _contender(name: str, width: int) -> tuple[Callable[[], torch.Tensor], int]:
    """A call that gives the winners' values, and the bytes that its layer holds."""
    torch.manual_seed(0)
    layer, winners = WideLinear(width, width, fan_out=FAN_OUT, k=K), random_winners(BATCH, K, width, _CPU)
    if name == "ours":
        return lambda: layer(winners).values, held_bytes(layer)
    if name == "stored":
        held = stored_synapses(layer)
        outputs = partial(stored_wide_in_chunks, winners.values, winners.indices, *held, width)
        nbytes = sum(each.nbytes for each in held)
    else:
        weight = layer.to_dense().weight
        outputs, nbytes = partial(encoder_matmul, winners.to_dense(), weight.T, None), weight.nbytes
    return lambda: outputs().topk(K, sorted=False).values, nbytes


def _lone_contender(name: str, width: int) -> Contender:
    return _contender(name, width)[0]


def _race(names: list[str], width: int, device: torch.device) -> Race:
    built = {name: _contender(name, width) for name in names}
    baselines = {name: run for name, (run, _) in built.items()}
    ours = baselines.pop("ours")

    def check() -> None:
        for baseline in baselines.values():
            assert_matches(ours().sort().values, baseline().sort().values)

    return Race(ours, baselines, check, {name: nbytes for name, (_, nbytes) in built.items()})


def costs_at(width: int, seconds: float) -> dict[str, Cost]:
    """Ours, and each baseline whose weights take at most a fifth of the machine's memory."""
    room = machine_bytes() // 5
    needs = {"ours": 0, "stored": 8 * width * FAN_OUT, "dense": 4 * width * width}
    names = [name for name, needed in needs.items() if needed <= room]
    peaks = {name: measure_peak(partial(_lone_contender, name, width)).run for name in names}
    result = measure(Case("wide", f"width {width}", partial(_race, names, width)), _CPU, seconds)
    return {name: Cost(result.seconds[name], result.nbytes[name], peaks[name]) for name in names}


@rc_context(STYLE)
def plot_widths(costs: dict[int, dict[str, Cost]], path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    panels = (
        ("seconds", "time", format_seconds),
        ("held_bytes", "bytes that the layer holds", format_bytes),
        ("peak_bytes", "peak memory of the whole process", format_bytes),
    )
    for axes, (field, title, in_units) in zip(figure.subplots(1, 3), panels, strict=True):
        for name, label in NAMES.items():
            curve = {width: getattr(each[name], field) for width, each in costs.items() if name in each}
            axes.loglog(list(curve), list(curve.values()), "o-", markersize=4, label=label)
        axes.set(xlabel="width", title=title)
        axes.set_xticks(list(costs), [f"{width:,}" for width in costs], fontsize=7)
        axes.xaxis.minorticks_off()
        if field == "peak_bytes":
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(
            FuncFormatter(lambda value, _, in_units=in_units: in_units(float(value)))
        )
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(color="#e4e4e4")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(
        f"One frozen square layer: k={K}, fan-out {FAN_OUT}, batch {BATCH}\n{summarise_hardware(_CPU)}",
        fontsize=9,
    )
    figure.savefig(path, dpi=130)
