"""The wide ops in plain PyTorch. Sums are float32 or wider, and rounded once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...formats.winners import bounded_indices, spoiled
from ...runtime.bits import WORD_BITS
from ...runtime.precision import widened
from ..products import as_matrix
from . import chunked, new_outer
from .chunked import wide_gradients as wide_gradients
from .chunked import wide_select as wide_select
from .wiring import Wiring, synapses


def _masked(terms: Tensor, units: Tensor, words: Tensor | None) -> Tensor:
    """`terms` `(..., stripes)`, zeroed at the absent synapses of `units` `(...)`."""
    if words is None:
        return terms
    bit = units[..., None] * terms.shape[-1] + torch.arange(terms.shape[-1], device=units.device)
    return terms.where(words[bit // WORD_BITS] >> bit % WORD_BITS & 1 != 0, 0)


def _weighted(
    terms: Tensor, units: Tensor, negative: Tensor, weight: Tensor | None, wiring: Wiring
) -> Tensor:
    return torch.where(negative, -terms, terms) * wiring.scale if weight is None else terms * weight[units]


def _at_targets(a: Tensor, targets: Tensor) -> Tensor:
    return widened(a.gather(-1, targets.flatten(-2))).view(targets.shape)


def wide_product(
    values: Tensor,
    indices: Tensor,
    at: Tensor | None,
    weight: Tensor | None,
    words: Tensor | None,
    seed: Tensor,
    wiring: Sequence[int],
    sparse_grad: bool,
) -> Tensor:
    if at is not None:
        return chunked.product_at(values, indices, at, weight, words, seed, wiring, sparse_grad)
    sizes = Wiring(*wiring)
    units, stray = bounded_indices(indices, sizes.in_features)
    targets, negative = synapses(units, seed, sizes)
    terms = _weighted(widened(spoiled(values, stray))[..., None], units, negative, weight, sizes)
    out = terms.new_zeros(*values.shape[:-1], sizes.width)
    return out.scatter_add_(-1, targets.flatten(-2), _masked(terms, units, words).flatten(-2)).to(
        values.dtype
    )


def wide_dots(
    a: Tensor,
    indices: Tensor,
    at: Tensor | None,
    weight: Tensor | None,
    words: Tensor | None,
    seed: Tensor,
    wiring: Sequence[int],
) -> Tensor:
    if at is not None:
        return chunked.dots_at(a, indices, at, weight, words, seed, wiring)
    sizes = Wiring(*wiring)
    units, stray = bounded_indices(indices, sizes.in_features)
    targets, negative = synapses(units, seed, sizes)
    terms = _weighted(_at_targets(a, targets), units, negative, weight, sizes)
    return spoiled(_masked(terms, units, words).sum(-1), stray).to(a.dtype).contiguous()


def wide_outer(
    values: Tensor,
    indices: Tensor,
    at: Tensor | None,
    a: Tensor,
    words: Tensor | None,
    seed: Tensor,
    wiring: Sequence[int],
    rows: Tensor | None,
) -> Tensor:
    if at is not None:
        return chunked.outer_at(values, indices, at, a, words, seed, wiring, rows)
    sizes = Wiring(*wiring)
    out = new_outer(widened(values), wiring, rows).zero_()
    slots, stray = bounded_indices(indices, out.shape[0])
    units = slots if rows is None else bounded_indices(rows, sizes.in_features)[0][slots]
    terms = spoiled(values, stray)[..., None] * _at_targets(a, synapses(units, seed, sizes)[0])
    return out.index_add_(0, slots.flatten(), as_matrix(_masked(terms, units, words))).to(values.dtype)
