"""What `torch.utils.flop_counter` counts: two for each multiply-add with a weight that exists.

It is imported when torch's counter is. Like torch, it leaves out biases, selections and elementwise work.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ..ops.wide.wiring import Wiring
from ..runtime.bits import count_bits
from ..runtime.op import ARGUMENTS, NAMESPACE


def _rows(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def _pixels(images: Tensor) -> int:
    return images.shape[0] * math.prod(images.shape[2:])


def _kept(words: Tensor | None, weights: int, masks: int = 1) -> int:
    """How many of a layer's weights its masks keep, on average. All, where a tracer hides the bits."""
    if words is None or type(words) is not Tensor or words.is_meta:
        return weights
    return int(count_bits(words.flatten()).sum()) // max(masks, 1)


def _per_task(stack: Tensor, tasks: Tensor | None, weights: int) -> int:
    return _kept(stack, weights, 1 if tasks is None else stack.shape[0])


def _masked_gradients(
    grad: Tensor, weight: Tensor, words: Tensor, straight_through: bool, wanted: list[bool]
) -> int:
    kept = _kept(words, weight.numel())
    return _pixels(grad) * (wanted[0] * kept + wanted[1] * (weight.numel() if straight_through else kept))


def _fanned(indices: Tensor, crow: Tensor, col: Tensor) -> int:
    return indices.numel() * col.numel() // max(crow.numel() - 1, 1)


def _synapses(indices: Tensor, words: Tensor | None, wiring: list[int]) -> int:
    sizes = Wiring(*wiring)
    return indices.numel() * _kept(words, sizes.in_features * sizes.stripes) // max(sizes.in_features, 1)


def _attended(query: Tensor, key: Tensor, value: Tensor) -> int:
    return _rows(query) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _dense(x: Tensor, weight: Tensor) -> int:
    return _rows(x) * weight.numel()


# By op: its multiply-adds, from those of its arguments that the function names. `out` is its result.
MULTIPLY_ADDS: dict[str, Callable[..., int]] = {
    "attention": _attended,
    "dense_linear": _dense,
    "sparse_product": lambda x, col: _rows(x) * col.numel(),
    "sparse_product_backward": lambda x, col: 2 * _rows(x) * col.numel(),
    "sampled_product": lambda a, col: _rows(a) * col.numel(),
    "sparse_convolution": lambda out, col: _pixels(out) * col.numel(),
    "sparse_convolution_backward": lambda grad, col, wanted: sum(wanted[:2]) * _pixels(grad) * col.numel(),
    "masked_product": lambda x, weight, words: _rows(x) * _kept(words, weight.numel()),
    "masked_outer": lambda a, out, words: _rows(a) * _kept(words, out.numel()),
    "masked_convolution": lambda out, weight, words: _pixels(out) * _kept(words, weight.numel()),
    "masked_convolution_backward": _masked_gradients,
    "int8_linear": lambda x, values: _dense(x, values),
    "int8_feed_forward": lambda x, up_values, down_values: _dense(x, up_values) + _dense(x, down_values),
    "int8_convolution": lambda out, values: _pixels(out) * values.numel(),
    "scored_product": _dense,
    "score_gradient": lambda a, weight: _dense(a, weight),
    "signed_linear": lambda x, words, outputs: _rows(x) * _kept(words, x.shape[-1] * outputs),
    "signed_transposed": lambda x, words, inputs: _rows(x) * _kept(words, x.shape[-1] * inputs),
    "stacked_linear": lambda x, weight, stack: x.shape[0] * _kept(stack, stack.shape[0] * weight.numel()),
    "multitask_product": lambda x, weight, stack, tasks: _rows(x) * _per_task(stack, tasks, weight.numel()),
    "multitask_outer": lambda a, out, stack, tasks: _rows(a) * _per_task(stack, tasks, out.numel()),
    "topk_gradient": lambda x, grad: x.numel() * grad.shape[-1],
    "fanout_product": _fanned,
    "fanout_product_backward": lambda indices, crow, col: 2 * _fanned(indices, crow, col),
    "wide_gradients": lambda indices, words, wiring: 2 * _synapses(indices, words, wiring),
    **dict.fromkeys(("wide_product", "wide_select", "wide_dots", "wide_outer"), _synapses),
    **dict.fromkeys(("topk_product", "magnitude_product", "batch_topk_product", "threshold_product"), _dense),
    **dict.fromkeys(
        ("winners_product", "ragged_product", "winners_dots", "ragged_dots"),
        lambda indices, weight: indices.numel() * weight.shape[1],
    ),
    **dict.fromkeys(("winners_outer", "ragged_outer"), lambda indices, a: indices.numel() * a.shape[-1]),
}


def _flops(name: str, *args: Any, out_val: Any = None) -> int:
    named = dict(zip(ARGUMENTS[name], args, strict=True), out=out_val)
    formula = MULTIPLY_ADDS[name]
    return 2 * formula(*map(named.__getitem__, inspect.signature(formula).parameters))


for _name in MULTIPLY_ADDS:
    register_flop_formula(getattr(getattr(torch.ops, NAMESPACE), _name), get_raw=True)(partial(_flops, _name))
