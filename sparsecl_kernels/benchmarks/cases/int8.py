"""Quantised layers against torch's dense int8 ones, floats in and out."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from ...baselines import int8 as stock
from ...formats import Int8Weight, Pattern
from ...nn.quantized import QuantizedConv2d, QuantizedLayer, QuantizedLinear
from ...ops.int8 import int8_feed_forward
from ..case import Case, Race

_ROUNDING = 0.03  # the relative error allowed against the float layer


def _prune_into(layer: QuantizedLayer, dense: nn.Linear | nn.Conv2d, density: float, width: int = 1) -> None:
    """Prunes `dense` at random, in blocks of `width` inputs, and gives `layer` its weight and bias."""
    dense.requires_grad_(False)
    weight = nn.init.normal_(dense.weight, std=(density * dense.weight[0].numel()) ** -0.5).flatten(1)
    mask = (torch.rand(len(weight), weight.shape[1] // width) < density).repeat_interleave(width, 1)
    weight *= mask
    kept = (weight[mask], Pattern.from_mask(mask)) if density < 1 else (weight, None)
    layer.set_weight(Int8Weight.from_float(*kept))
    layer.register_parameter("bias", dict(dense.named_parameters())["bias"])


def _race(
    ours: Callable[[Tensor], Tensor], rivals: stock.Layers, exact: Callable[[Tensor], Tensor], x: Tensor
) -> Race:
    def check() -> None:
        error = float((ours(x) - exact(x)).norm() / exact(x).norm())
        assert error < _ROUNDING, f"a relative error of {error:.2g} against the float layer"

    return Race(partial(ours, x), {name: partial(each, x) for name, each in rivals.items()}, check)


def _linears(
    inputs: int, outputs: int, density: float, width: int = 1
) -> tuple[QuantizedLinear, stock.Layers, nn.Linear]:
    layer, dense = QuantizedLinear(inputs, outputs), nn.Linear(inputs, outputs)
    _prune_into(layer, dense, density, width)
    return layer, stock.dynamic_linears(dense.weight, dense.bias), dense


def _linear(inputs: int, outputs: int, batch: int, density: float, width: int, _: torch.device) -> Race:
    return _race(*_linears(inputs, outputs, density, width), torch.randn(batch, inputs))


def _feed_forward(_: torch.device) -> Race:
    (up, ups, dense_up), (down, downs, dense_down) = _linears(768, 3072, 0.1), _linears(3072, 768, 0.1)
    weights = up.int8_weight, up.bias, down.int8_weight, down.bias

    def in_turn(first: Callable[[Tensor], Tensor], second: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return second(gelu(first(x))).add_(x)

    return _race(
        lambda x: int8_feed_forward(x, *weights, activation="gelu", residual=x),
        {name: partial(in_turn, ups[name], downs[name]) for name in ups},
        partial(in_turn, dense_up, dense_down),
        torch.randn(1024, 768),
    )


def _convolution(inputs: int, outputs: int, kernel: int, side: int, _: torch.device) -> Race:
    sizes = inputs, outputs, kernel
    layer, dense = QuantizedConv2d(*sizes, padding=kernel // 2), nn.Conv2d(*sizes, padding=kernel // 2)
    _prune_into(layer, dense, 0.1)
    assert dense.bias is not None
    x = torch.randn(8, inputs, side, side).contiguous(memory_format=torch.channels_last)
    return _race(layer, stock.static_convolutions(dense.weight, dense.bias, kernel // 2, 5), dense, x)


def _linear_case(inputs: int, outputs: int, batch: int, density: float, width: int = 1) -> Case:
    label = f"{inputs}->{outputs}, batch {batch}, density {density}" + f", 1x{width} blocks" * (width > 1)
    quick = (inputs, density, width) == (768, 0.1, 1) and batch in (1, 256)
    return Case("int8", label, partial(_linear, inputs, outputs, batch, density, width), quick=quick)


_SHAPES = (768, 3072), (3072, 768)
CASES = [
    *(_linear_case(*shape, 256, density) for shape in _SHAPES for density in (1, 0.5, 0.3, 0.2, 0.1, 0.05)),
    *(_linear_case(*shape, 256, 0.1, 4) for shape in _SHAPES),
    *(_linear_case(*shape, batch, 0.1) for shape in _SHAPES for batch in (1, 4, 16, 64)),
    *(_linear_case(*shape, batch, 1) for shape in _SHAPES for batch in (1, 16)),
    Case("int8", "feed-forward 768->3072->768, batch 1024, density 0.1", _feed_forward, quick=False),
    *(
        Case(
            "int8",
            f"convolution {inputs}->{outputs} {kernel}x{kernel}, 8x{side}x{side}, density 0.1",
            partial(_convolution, inputs, outputs, kernel, side),
            quick=False,
        )
        for inputs, outputs, kernel, side in ((64, 64, 3, 56), (256, 256, 3, 14), (1024, 256, 1, 14))
    ),
]
