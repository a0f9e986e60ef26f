"""Torch's dense int8 layers, floats in and out, on each of its engines."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

Layers = dict[str, Callable[[Tensor], Tensor]]


def _packed(weight: Tensor, pack: Callable[[Tensor], Any]) -> Iterator[tuple[str, Any]]:
    scales, previous = weight.flatten(1).abs().amax(1).double() / 127, torch.backends.quantized.engine
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch is moving these layers to another package
        integers = torch.quantize_per_channel(weight, scales, torch.zeros_like(scales).long(), 0, torch.qint8)
    supported = torch.backends.quantized.supported_engines
    engines: list[str] = [name for name in ("fbgemm", "onednn") if name in supported]
    for engine in engines or ["qnnpack"]:
        torch.backends.quantized.engine = engine
        try:
            packed = pack(integers)
        finally:
            torch.backends.quantized.engine = previous
        yield engine, packed


def dynamic_linears(weight: Tensor, bias: Tensor) -> Layers:
    """Each quantises its input on every call, with one scale for the whole batch."""
    ops = torch.ops.quantized

    def linear(packed: Any, x: Tensor) -> Tensor:
        return ops.linear_dynamic.default(x, packed, False)

    engines = _packed(weight, lambda integers: ops.linear_prepack(integers, bias))
    return {engine: partial(linear, packed) for engine, packed in engines}


def static_convolutions(weight: Tensor, bias: Tensor, padding: int, largest: float) -> Layers:
    """Their inputs and outputs are known beforehand to lie within `largest` of zero."""
    ops, step = torch.ops.quantized, largest / 127

    def convolve(packed: Any, x: Tensor) -> Tensor:
        return ops.conv2d(
            torch.quantize_per_tensor(x, step, 128, torch.quint8), packed, step, 128
        ).dequantize()

    engines = _packed(
        weight, lambda integers: ops.conv2d_prepack(integers, bias, [1, 1], [padding] * 2, [1, 1], 1)
    )
    return {engine: partial(convolve, packed) for engine, packed in engines}
