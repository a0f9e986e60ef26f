"""Products with sparse activations in plain PyTorch. Sums are float32 or wider, and rounded once."""

from collections.abc import Iterator

from torch import Tensor

from ...formats.ragged_winners import RaggedWinners, entry_rows
from ...formats.winners import Winners, bounded_indices, spoiled
from ...runtime.precision import widened
from ..products import as_matrix
from .encoder import chunk_rows
from .encoder import magnitude_product as magnitude_product
from .encoder import topk_product as topk_product
from .ragged_encoder import batch_topk_product as batch_topk_product
from .ragged_encoder import passing_winners as passing_winners
from .ragged_encoder import threshold_product as threshold_product
from .rows import new_table


def winners_product(
    values: Tensor, indices: Tensor, weight: Tensor, bias: Tensor | None, sparse_grad: bool
) -> Tensor:
    indices, stray = bounded_indices(indices, weight.shape[0])
    factors = widened(spoiled(values, stray))
    out = factors.new_zeros(*values.shape[:-1], weight.shape[1])
    for factor, unit in zip(factors.unbind(-1), indices.unbind(-1), strict=True):
        out += factor[..., None] * weight[unit]
    return (out if bias is None else out + bias).to(values.dtype)


def winners_dots(a: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    indices, stray = bounded_indices(indices, weight.shape[0])
    out = a.new_empty(indices.shape)
    for place, unit in enumerate(indices.unbind(-1)):
        out[..., place] = (widened(a) * weight[unit]).sum(-1)
    return spoiled(out, stray)


def winners_outer(values: Tensor, indices: Tensor, a: Tensor, units: int) -> Tensor:
    indices, stray = bounded_indices(indices, units)
    factors = as_matrix(widened(spoiled(values, stray)))
    out = factors.new_zeros(units, a.shape[-1])
    for factor, unit in zip(factors.T, as_matrix(indices).T, strict=True):
        out.index_add_(0, unit, factor[:, None] * as_matrix(a))
    return out.to(values.dtype)


def winners_to_rows(values: Tensor, indices: Tensor, lengths: Tensor | None, width: int) -> Tensor:
    winners = (
        Winners(values, indices, width) if lengths is None else RaggedWinners(values, indices, lengths, width)
    )
    return winners.to_dense()


def winners_of_rows(rows: Tensor, indices: Tensor, lengths: Tensor | None) -> Tensor:
    indices, stray = bounded_indices(indices, rows.shape[-1])
    if lengths is None:
        return spoiled(rows.gather(-1, indices), stray).contiguous()
    return spoiled(as_matrix(rows)[entry_rows(lengths, len(indices)), indices], stray)


def passing(scores: Tensor, thresholds: Tensor, magnitude: bool) -> Tensor:
    ranks = widened(scores.abs() if magnitude else scores)
    return (ranks <= thresholds).logical_not_().flatten().nonzero()[:, 0]


def ragged_product(
    values: Tensor, indices: Tensor, weight: Tensor, bias: Tensor | None, sparse_grad: bool, lengths: Tensor
) -> Tensor:
    indices, stray = bounded_indices(indices, weight.shape[0])
    out = _summed(spoiled(values, stray), weight, indices, entry_rows(lengths, len(indices)), lengths.numel())
    return (out if bias is None else out + bias).to(values.dtype).view(*lengths.shape, weight.shape[1])


def ragged_dots(a: Tensor, indices: Tensor, weight: Tensor, lengths: Tensor) -> Tensor:
    indices, stray = bounded_indices(indices, weight.shape[0])
    out, samples = a.new_empty(indices.shape), widened(as_matrix(a))
    for dots, rows, units in _in_chunks(samples, out, entry_rows(lengths, len(indices)), indices):
        dots.copy_((samples[rows] * weight[units]).sum(1))
    return spoiled(out, stray)


def ragged_outer(
    values: Tensor, indices: Tensor, a: Tensor, units: int, transposed: bool, lengths: Tensor
) -> Tensor:
    indices, stray = bounded_indices(indices, units)
    sums = _summed(spoiled(values, stray), as_matrix(a), entry_rows(lengths, len(indices)), indices, units)
    return new_table(values, units, a.shape[-1], transposed).copy_(sums)


def _summed(values: Tensor, table: Tensor, sources: Tensor, targets: Tensor, count: int) -> Tensor:
    """`count` rows, with each value times its source's row of `table` added to its target."""
    out = widened(values).new_zeros(count, table.shape[1])
    for factors, source, target in _in_chunks(out, widened(values), sources, targets):
        out.index_add_(0, target, factors[:, None] * table[source])
    return out


def _in_chunks(matrix: Tensor, *entries: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """So few entries at a time that a row of `matrix` for each takes little memory."""
    return zip(*(each.split(chunk_rows(matrix, matrix.shape[1])) for each in entries), strict=True)
