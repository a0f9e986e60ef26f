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

from ..nn.parts import dense_linear
from ..nn.patterned import PatternedLayer
from ..nn.sparse import SparseLinear
from ..runtime.checks import check_module
from ..runtime.plans import plans_of
from ..runtime.timer import time_contenders
from ..runtime.torch_compat import tree_leaves
from ..runtime.units import format_bytes, format_number, format_seconds
from ..surgery.calling import evaluating
from ..surgery.kinds import form_of
from ..surgery.layers import (
    converted,
    density_of,
    is_sparse_enough,
    kept_weights,
    obstacle,
    stored,
    weight_shape,
)
from ..surgery.tree import named_layers, obstacles

_SECONDS_IN_ALL = 1.0
_SECONDS_A_LAYER = 0.05
_LARGEST_DENSE_BYTES = 1 << 27  # far beyond any cache, where time grows in step with the rows


@dataclass(frozen=True)
class LayerProfile:
    """One layer against its dense equal. Seconds cover all of its calls in one forward pass.

    `form` is "sparse" or "masked"; "pruned" for a dense layer that was measured as `sparsify_` would make it;
    or "dense" for one that `sparsify_` would leave. Where a sparse layer's dense weight would take over
    128 MB, `dense_seconds` is scaled up from as many rows as fit in that, and `extrapolated` is true.
    """

    name: str
    form: str
    density: float
    calls: int
    seconds: float
    dense_seconds: float
    nbytes: int
    dense_nbytes: int
    extrapolated: bool = False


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
        if large := [layer.name for layer in self.layers if layer.extrapolated]:
            lines.append(f"The dense time is scaled up from some of the rows for: {', '.join(large)}.")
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
    """Parameters, buffers, patterns, and the plans that kernels have built on those so far."""
    tensors = [*layer.parameters(), *layer.buffers()]
    for module in layer.modules():
        if isinstance(module, PatternedLayer):
            tensors += [each for each in tree_leaves(vars(module)) if isinstance(each, Tensor)]
    plans = [plan for each in tensors if type(each) is Tensor for plan in plans_of(each)]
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
    form, shape = form_of(layer) or "dense", weight_shape(layer)
    dense, scale = _dense_equal(layer)
    ours = dense if form == "dense" else layer
    if form == "dense" and not fixed and is_sparse_enough(layer):
        form, ours = "pruned", converted(layer, "sparse", kept_weights(layer))
    if len(shape) == 4 and fed and fed[0].dim() == 4 and fed[0].stride(1) == 1:
        dense.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    # `forward`, since the user's hooks should not see these calls.
    contenders = {each: partial(_call_on_each, each.forward, fed) for each in (ours, dense)}
    seconds = (
        _median_seconds(contenders, stored(layer, "weight").device, budget) if fed else {ours: 0, dense: 0}
    )
    times = seconds[ours], seconds[dense] * scale
    sizes = held_bytes(ours), round(held_bytes(dense) * scale)
    return LayerProfile(name, form, density_of(layer), len(fed), *times, *sizes, extrapolated=scale > 1)


def _dense_equal(layer: nn.Module) -> tuple[nn.Module, float]:
    """The layer in its dense form or, if that is too large, a part of it; and how many make the whole."""
    if isinstance(layer, SparseLinear):
        rows = max(_LARGEST_DENSE_BYTES // max(layer.in_features * layer.values.itemsize, 1), 1)
        if rows < layer.out_features:
            weight = nn.Parameter(layer.values.new_ones(rows, layer.in_features))
            bias = None if layer.bias is None else layer.bias[:rows]
            return dense_linear(weight, bias, False), layer.out_features / rows
    return converted(layer, "dense"), 1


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
