"""Calls of each routed op at random sizes, straight to its CPU back end."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formats.bit_mask import BitMask
from ...formats.pattern import Pattern
from ...ops.convolution import costs as convolution_costs
from ...ops.convolution import cpu as convolution
from ...ops.convolution.layout import layout_of
from ...ops.masked import cpu as masked
from ...ops.multitask import costs as multitask_costs
from ...ops.multitask import cpu as multitask
from ...ops.routing import Router
from ...ops.sparse import costs as sparse_costs
from ...ops.sparse import cpu as sparse
from ...ops.supermask import costs as supermask_costs
from ...ops.supermask import cpu as supermask
from ...ops.winners import costs as winners_costs
from ...ops.winners import cpu as winners
from ...runtime.bits import word_count
from ...runtime.timer import Contender
from ..cases.wide import random_winners
from ..sweep.draw import Draw

_BAG_COST = 4  # in dense multiply-adds: what a gathered term costs


class RoutedCall(NamedTuple):
    """`sizes` are what `run` asks `router` about."""

    router: Router[Any]
    sizes: tuple[Any, ...]
    run: Contender


def _numbers(draw: Draw, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=draw.dtype).uniform_(-1, 1)


def _random_words(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def _weights(draw: Draw, rows: int, columns: int) -> tuple[Pattern, Tensor, Tensor]:
    """A pattern with some entry, its mask's words, and a dense weight."""
    mask = draw.mask((rows, columns), min(draw.density(), 0.95), draw.chance(0.2))
    mask[0, 0] = True
    return Pattern.from_mask(mask), BitMask.from_bool(mask).words, _numbers(draw, rows, columns)


def linear_calls(draw: Draw) -> Iterator[RoutedCall]:
    """A mask is new at each call, as it may be in training."""
    batch, columns, rows = draw.product()
    x, grad = _numbers(draw, batch, columns), _numbers(draw, batch, rows)
    pattern, words, weight = _weights(draw, rows, columns)
    indices, values = (pattern.crow, pattern.col), _numbers(draw, pattern.nnz)
    forward, transposed, sampled = sparse_costs.FORWARD, sparse_costs.TRANSPOSED, sparse_costs.SAMPLED
    runs: dict[tuple[str, bool], Contender] = {
        (forward, False): lambda: sparse.sparse_product(x, values, None, *indices, columns, 1, 1, False),
        (transposed, False): lambda: sparse.sparse_product(grad, values, None, *indices, columns, 1, 1, True),
        (sampled, False): lambda: sparse.sampled_product(grad, x, *indices, 1, 1),
        (sparse_costs.BOTH_GRADIENTS, False): lambda: sparse.sparse_product_backward(
            grad, x, values, *indices, 1, 1
        ),
        (forward, True): lambda: masked.masked_product(x, weight, None, words.clone(), False, False),
        (transposed, True): lambda: masked.masked_product(grad, weight, None, words.clone(), True, False),
        (sampled, True): lambda: masked.masked_outer(grad, x, words.clone()),
    }
    for (product, is_masked), run in runs.items():
        yield RoutedCall(sparse_costs.linear, (product, batch, rows, columns, pattern.nnz, is_masked), run)


def convolution_calls(draw: Draw) -> Iterator[RoutedCall]:
    depthwise = draw.chance(0.35)
    kernel = draw.pick([3, 5, 7], [4, 1, 1]) if depthwise else draw.pick([1, 3, 5, 7], [4, 8, 1, 1])
    stride, images = draw.pick([1, 1, 2]), draw.pick([torch.contiguous_format, torch.channels_last])
    while True:
        batch, inputs, side = draw.count(1, 128), draw.count(3, 1024), draw.count(4, 112)
        rows, groups = (inputs, inputs) if depthwise else (draw.count(10, 1024), 1)
        weights, pixels = rows * inputs // groups * kernel**2, batch * side**2
        if draw.fits(
            weights * pixels / stride**2 * (100 if depthwise else 4), weights, 4 * pixels * (inputs + rows)
        ):
            break
    if (kernel, stride) == (1, 2) and inputs < 16:
        images = torch.contiguous_format  # or torch's own weight gradient corrupts the heap
    geometry = (kernel, kernel), (stride, stride), (kernel // 2, kernel // 2), (1, 1), groups
    x = _numbers(draw, batch, inputs, side, side).contiguous(memory_format=images)
    layout = layout_of(x, rows, geometry)
    grad = _numbers(draw, *layout.out_shape).contiguous(memory_format=images)
    pattern, words, weight = _weights(draw, rows, layout.columns)
    weight, wanted = weight.view(layout.weight_shape), (True, True, False)
    indices, values = (pattern.crow, pattern.col), _numbers(draw, pattern.nnz)
    runs: dict[tuple[bool, bool], Contender] = {
        (False, False): lambda: convolution.sparse_convolution(x, values, None, *indices, *geometry),
        (True, False): lambda: convolution.sparse_convolution_backward(
            grad, x, values, *indices, wanted, *geometry
        ),
        (False, True): lambda: convolution.masked_convolution(
            x, weight, None, words.clone(), False, *geometry
        ),
        (True, True): lambda: convolution.masked_convolution_backward(
            grad, x, weight, words.clone(), False, wanted, *geometry
        ),
    }
    for flags, run in runs.items():
        yield RoutedCall(convolution_costs.convolution, (layout, pattern.nnz, *flags), run)


def supermask_calls(draw: Draw) -> Iterator[RoutedCall]:
    batch, inputs, outputs = draw.product()
    x, bits = _numbers(draw, batch, inputs), _random_words(2, word_count(inputs * outputs))
    for transposed, product in enumerate([supermask.signed_linear, supermask.signed_transposed]):
        run = partial(product, x, bits[0], bits[1], outputs, 1.0)
        yield RoutedCall(supermask_costs.signed_linear, (batch, inputs, outputs, bool(transposed)), run)


def multitask_calls(draw: Draw) -> Iterator[RoutedCall]:
    while True:
        batch, inputs, outputs = draw.product()
        count = 1 if draw.chance(0.5) else min(draw.count(2, 16), batch)
        if draw.fits(2 * batch * inputs * outputs, count * inputs * outputs):
            break
    x, weight = _numbers(draw, batch, inputs), _numbers(draw, outputs, inputs)
    stack = _random_words(count, word_count(inputs * outputs))
    tasks = torch.arange(batch) % count if count > 1 else None
    for transposed, samples in enumerate([x, _numbers(draw, batch, outputs)]):
        run = partial(multitask.multitask_product, samples, weight, None, stack, tasks, bool(transposed))
        yield RoutedCall(
            multitask_costs.multitask_linear, (batch, outputs, inputs, count, bool(transposed)), run
        )


def winners_calls(draw: Draw) -> Iterator[RoutedCall]:
    while True:
        batch, units, features = draw.product()
        k = draw.k(units)
        if draw.fits(batch * k * features * _BAG_COST, 0):
            break
    indices, values = random_winners(batch, k, units, draw.device).indices, _numbers(draw, batch, k)
    weight, grad = _numbers(draw, units, features), _numbers(draw, batch, features)
    runs: dict[str, Contender] = {
        winners_costs.PRODUCT: lambda: winners.winners_product(values, indices, weight, None, False),
        winners_costs.DOTS: lambda: winners.winners_dots(grad, indices, weight),
        winners_costs.OUTER: lambda: winners.winners_outer(values, indices, grad, units),
    }
    for product, run in runs.items():
        yield RoutedCall(winners_costs.winners_linear, (product, batch, k, units, features), run)


OPS: list[Callable[[Draw], Iterator[RoutedCall]]] = [
    linear_calls,
    convolution_calls,
    supermask_calls,
    multitask_calls,
    winners_calls,
]
