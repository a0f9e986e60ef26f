"""Measures each layer of a model, sparse against dense."""

import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.checks import check_module
from ..runtime.plans import plans_of
from ..runtime.timer import time_contenders
from ..runtime.torch_compat import tree_leaves
from ..runtime.units import format_bytes, format_number, format_seconds
from ..surgery.calling import evaluating
from ..surgery.layers import converted, form_of, is_sparse_enough, kept_weights, obstacle, stored
from ..surgery.tree import named_layers, obstacles

_SECONDS_IN_ALL = 1.0
_SECONDS_A_LAYER = 0.05


@dataclass(frozen=True)
class LayerProfile:
    """One layer against its dense equal. Seconds cover all of its calls in one forward pass.

    `form` is "sparse" or "masked"; "pruned" for a dense layer that was measured as `sparsify_` would make it;
    or "dense" for one that `sparsify_` would leave.
    """

    name: str
    form: str
    density: float
    calls: int
    seconds: float
    dense_seconds: float
    nbytes: int
    dense_nbytes: int


@dataclass(frozen=True, repr=False)
class Profile:
    """A row for each linear or convolutional layer, and the `seconds` of the whole model as it stands."""

    layers: list[LayerProfile]
    seconds: float

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [
            ("layer", "form", "density", "time", "dense", "speed-up", "bytes", "of dense")
        ]
        rows += [
            (layer.name, layer.form, f"{layer.density:.3f}", *_figures([layer])) for layer in self.layers
        ]
        rows.append(("all layers", "", "", *_figures(self.layers)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(format, row, map("{}{}".format, "<<>>>>>>", widths))) for row in rows]
        lines.append(f"The whole model takes {format_seconds(self.seconds)} as it stands.")
        if any(layer.form == "pruned" for layer in self.layers):
            lines.append('A "pruned" layer is still dense, and was measured as sparsify_ would make it.')
        return "\n".join(lines)


def profile(model: nn.Module, *inputs: Any, **named_inputs: Any) -> Profile:
    """Times each linear and convolutional layer beside its dense equal, on what `model(*inputs)` feeds it.

    The model runs in evaluation mode without gradients, and is left as it was. Print the result.
    """
    check_module("model", model)
    with evaluating(model), torch.no_grad():
        run = partial(model, *inputs, **named_inputs)
        fed = _inputs_of_layers(model, run)
        fixed = obstacles(model)
        names = {layer: names[0] for layer, names in named_layers(model).items() if not obstacle(layer)}
        budget = min(_SECONDS_A_LAYER, _SECONDS_IN_ALL / max(len(names), 1))
        layers = [_measure(name, layer, layer in fixed, fed[layer], budget) for layer, name in names.items()]
        device = next(model.parameters(), torch.empty(0)).device
        return Profile(layers, _median_seconds({"model": run}, device, budget)["model"])


def held_bytes(layer: nn.Module) -> int:
    """Parameters, buffers, and the plans that kernels have built on those so far."""
    tensors = [*layer.parameters(), *layer.buffers()]
    plans = [plan for buffer in layer.buffers() for plan in plans_of(buffer)]
    return sum(
        getattr(each, "nbytes", 0)
        for each in {id(each): each for each in tensors + tree_leaves(plans)}.values()
    )


def _inputs_of_layers(model: nn.Module, run: Callable[[], object]) -> dict[nn.Module, list[Tensor]]:
    fed: dict[nn.Module, list[Tensor]] = {layer: [] for layer in named_layers(model)}

    def record(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = next(iter((*args, *kwargs.values())))
        fed[layer].append(torch.cat(x.unbind()) if isinstance(x, Tensor) and x.is_nested else x)

    with ExitStack() as hooks:
        for layer in fed:
            hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        run()
    return fed


def _measure(name: str, layer: nn.Module, fixed: bool, fed: list[Tensor], budget: float) -> LayerProfile:
    form, mask = form_of(layer) or "dense", kept_weights(layer)
    ours = dense = converted(layer, "dense")
    if form != "dense":
        ours = layer
    elif not fixed and is_sparse_enough(mask):
        form, ours = "pruned", converted(layer, "sparse", mask)
    if mask.dim() == 4 and fed and fed[0].dim() == 4 and fed[0].stride(1) == 1:
        dense.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    # `forward`, since the user's hooks should not see these calls.
    contenders = {each: partial(_call_on_each, each.forward, fed) for each in (ours, dense)}
    seconds = (
        _median_seconds(contenders, stored(layer, "weight").device, budget) if fed else {ours: 0, dense: 0}
    )
    density = int(mask.count_nonzero()) / max(mask.numel(), 1)
    return LayerProfile(
        name, form, density, len(fed), seconds[ours], seconds[dense], held_bytes(ours), held_bytes(dense)
    )


def _call_on_each(forward: Callable[[Tensor], Tensor], fed: list[Tensor]) -> None:
    for x in fed:
        forward(x)


def _median_seconds(contenders: dict[Any, Any], device: torch.device, budget: float) -> dict[Any, float]:
    return {
        key: statistics.median(rounds) for key, rounds in time_contenders(contenders, device, budget).items()
    }


def _figures(layers: list[LayerProfile]) -> Iterator[str]:
    seconds = math.fsum(layer.seconds for layer in layers)
    dense_seconds = math.fsum(layer.dense_seconds for layer in layers)
    nbytes, dense_nbytes = sum(layer.nbytes for layer in layers), sum(layer.dense_nbytes for layer in layers)
    if seconds:
        yield from (
            format_seconds(seconds),
            format_seconds(dense_seconds),
            f"{format_number(dense_seconds / seconds)}x",
        )
    else:
        yield from ("not called", "", "")
    yield from (format_bytes(nbytes), f"{nbytes / dense_nbytes:.0%}" if dense_nbytes else "")
