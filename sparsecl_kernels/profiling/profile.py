"""Measures each layer of a model, sparse against dense."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import nn as our
from ..baselines.models import PackedLinear
from ..nn.l0 import GatedLayer
from ..nn.parts import dense_linear
from ..nn.patterned import PatternedLayer
from ..nn.wide import WideLinear
from ..ops.products import as_matrix
from ..runtime.checks import check_module
from ..runtime.plans import plans_of
from ..runtime.timer import time_contenders
from ..runtime.torch_compat import tree_leaves
from ..runtime.units import format_bytes, format_number, format_seconds
from ..surgery.calling import evaluating
from ..surgery.kinds import PRUNABLE, form_of, is_swapped
from ..surgery.layers import (
    converted,
    density_of,
    is_sparse_enough,
    kept_weights,
    obstacle,
)
from ..surgery.tree import obstacles

_SECONDS_IN_ALL = 1.0
_SECONDS_A_LAYER = 0.05
_LARGEST_DENSE_BYTES = 1 << 27  # far beyond any cache, where time grows in step with the rows
_OUR_LAYERS = tuple(each for each in vars(our).values() if isinstance(each, type))


class _Call(NamedTuple):
    """A layer's first input, and the call, to be made again."""

    x: Any
    again: Callable[[], object]


@dataclass(frozen=True)
class LayerProfile:
    """One layer against its dense equal. Seconds cover all of its calls in one forward pass.

    `form` is "sparse" or "masked"; "pruned" for a dense layer that was measured as `sparsify_` would make it;
    or "dense" for one that `sparsify_` would leave. It may also be "supermask" or "int8", and for any other
    layer of this package it is the class's name. Where the dense weight would take over 128 MB,
    `dense_seconds` is scaled up from as many rows as fit in that, and `extrapolated` is true.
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
    """A row for each layer, and the `seconds` of the whole model as it stands."""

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
    """Times each layer of `model` against a dense layer of the same size, and returns a printable report.

    It calls `model(*inputs, **named_inputs)` to record each layer's inputs, and times the layer on those. It
    covers linear and convolutional layers, and all layers of this package. The model runs in evaluation mode
    without gradients, and is left unchanged.

    The report's `seconds` is the time of the whole model. Each entry of its `layers` has a `name`, `form`,
    `density`, `calls`, `seconds`, `dense_seconds`, `nbytes` and `dense_nbytes`.

    >>> model = sk.sparsify_(nn.Sequential(nn.Linear(64, 256)), 0.25)
    >>> layer = sk.profile(model, torch.randn(8, 64)).layers[0]
    >>> layer.name, layer.form, layer.density
    ('0', 'sparse', 0.25)
    """
    check_module("model", model)
    with evaluating(model), torch.no_grad():
        run = partial(model, *inputs, **named_inputs)
        names, fixed = _named_layers(model), obstacles(model)
        fed = _calls_of(names, run)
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


def _named_layers(model: nn.Module) -> dict[nn.Module, str]:
    """The dense layers that compute what torch's do, and all of ours but those inside another."""
    names: dict[nn.Module, str] = {}
    inner: set[nn.Module] = set()
    for name, module in model.named_modules():
        if _is_ours(module) and module not in inner:
            names[module] = name
            inner.update(module.modules())
        elif form_of(module) == "dense" and not obstacle(module):
            names[module] = name
    return names


def _is_ours(module: nn.Module) -> bool:
    return isinstance(module, _OUR_LAYERS) or is_swapped(module)


def _calls_of(layers: Iterable[nn.Module], run: Callable[[], object]) -> dict[nn.Module, list[_Call]]:
    fed: dict[nn.Module, list[_Call]] = {layer: [] for layer in layers}

    def record(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named = dict(kwargs)
        x, *rest = args or (named.pop(next(iter(named))),)
        x = torch.cat(x.unbind()) if isinstance(x, Tensor) and x.is_nested else x
        # A parent may give a layer its mask or its gates only for the length of a call.
        as_called = object.__new__(type(layer))
        vars(as_called).update(
            vars(layer), _parameters=dict(layer._parameters), _buffers=dict(layer._buffers)
        )
        fed[layer].append(_Call(x, partial(as_called.forward, x, *rest, **named)))

    with ExitStack() as hooks:
        for layer in fed:
            hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        run()
    return fed


def _measure(name: str, layer: nn.Module, fixed: bool, fed: list[_Call], budget: float) -> LayerProfile:
    inputs = [call.x.to_dense() for call in fed]
    form, (dense, scale) = form_of(layer) or type(layer).__name__, _dense_equal(layer, inputs)
    ours = dense if form == "dense" else layer
    if form == "dense" and not fixed and is_sparse_enough(layer):
        form, ours = "pruned", converted(layer, "sparse", kept_weights(layer))
    if isinstance(dense, nn.Conv2d) and inputs and inputs[0].dim() == 4 and inputs[0].stride(1) == 1:
        dense.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    # `forward`, since the user's hooks should not see these calls.
    calls: dict[nn.Module, list[Callable[[], object]]]
    calls = {each: [partial(each.forward, x) for x in inputs] for each in (ours, dense)}
    if ours is layer:
        calls[ours] = [call.again for call in fed]
    if ours is not dense and (packed := _packed(dense, inputs)) is not None:
        calls[packed] = [partial(packed.forward, x) for x in inputs]
    contenders = {each: partial(_call_each, own) for each, own in calls.items()}
    seconds = _median_seconds(contenders, inputs[0].device, budget) if fed else {ours: 0, dense: 0}
    times = (
        seconds[ours],
        min((seconds[each] for each in seconds if each is not ours), default=seconds[dense]) * scale,
    )
    sizes = held_bytes(ours), round(held_bytes(dense) * scale)
    return LayerProfile(name, form, _density(layer), len(fed), *times, *sizes, extrapolated=scale > 1)


def _dense_equal(layer: Any, inputs: list[Tensor]) -> tuple[nn.Module, float]:
    """A dense layer of the same size or, if that is too large, a part of one; and how many make the whole.

    An activation has none, and stands for itself.
    """
    if form_of(layer) != "dense" and hasattr(layer, "in_features"):
        held = (*inputs, *layer.parameters(), *layer.buffers())
        like = next((each for each in held if each.is_floating_point()), torch.empty(0))
        rows = min(
            max(_LARGEST_DENSE_BYTES // max(layer.in_features * like.itemsize, 1), 1), layer.out_features
        )
        weight = nn.Parameter(like.new_ones(rows, layer.in_features))
        bias = None if getattr(layer, "bias", None) is None else like.new_ones(rows)
        return dense_linear(weight, bias, False), layer.out_features / rows if rows else 1
    if form_of(layer):
        return converted(layer, "dense"), 1
    return layer.to_dense() if hasattr(layer, "to_dense") else layer, 1


def _packed(dense: nn.Module, inputs: list[Tensor]) -> nn.Module | None:
    """The same layer on oneDNN, if that may be faster than torch's choice."""
    if (
        type(dense) is not nn.Linear
        or not inputs
        or not dense.weight.numel()
        or torch.is_autocast_enabled("cpu")
    ):
        return None
    matrices = [as_matrix(x) for x in inputs]
    return PackedLinear(dense, len(matrices[0])) if all(map(PackedLinear.suits, matrices)) else None


def _density(layer: Any) -> float:
    """The share of a dense layer's weights that it has."""
    if form_of(layer) in (*PRUNABLE, "supermask"):
        return density_of(layer)
    if isinstance(layer, WideLinear):
        return layer.mask.count() / max(layer.in_features * layer.out_features, 1)
    if isinstance(layer, GatedLayer):
        return density_of(layer.to_dense())  # type: ignore[operator]
    return getattr(getattr(layer, "synapses", layer), "density", 1.0)


def _call_each(calls: list[Callable[[], object]]) -> None:
    for call in calls:
        call()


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
