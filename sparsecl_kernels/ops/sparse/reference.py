"""Sparse products in plain PyTorch, entry by entry, in memory that grows with the entries."""

from collections.abc import Iterator

from torch import Tensor

from ...formats.pattern import entry_rows
from ...runtime.precision import working_dtype
from ..products import as_matrix, dense_outer, dense_product, new_output

_TERMS_AT_ONCE = 1 << 20


def _by_feature(x: Tensor) -> Tensor:
    """`(width, batch)`, in the dtype of the sums."""
    return as_matrix(x).T.to(working_dtype(x)).contiguous()


def _is_quicker_dense(x: Tensor, crow: Tensor, col: Tensor, columns: int) -> bool:
    """As on a GPU that has no kernels here, if a dense copy is in proportion to the entries."""
    return not x.is_cpu and 0 < (len(crow) - 1) * columns <= 256 * len(col)


def _runs(nnz: int, batch: int) -> Iterator[slice]:
    step = max(1, _TERMS_AT_ONCE // max(batch, 1))
    return (slice(start, start + step) for start in range(0, nnz, step))


def sparse_product(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    crow: Tensor,
    col: Tensor,
    columns: int,
    block_rows: int,
    block_columns: int,
    transposed: bool,
) -> Tensor:
    if _is_quicker_dense(x, crow, col, columns):
        return dense_product(x, scatter_values(values, crow, col, columns), bias, transposed)
    row, col = entry_rows(crow, len(col)), col.long()
    source, target, width = (row, col, columns) if transposed else (col, row, len(crow) - 1)
    inputs = _by_feature(x)
    sums = inputs.new_zeros(width, inputs.shape[1])
    for run in _runs(len(col), inputs.shape[1]):
        sums.index_add_(0, target[run], inputs.index_select(0, source[run]) * values[run, None])
    out = new_output(x, width)
    as_matrix(out).copy_(sums.T if bias is None else sums.T + bias)
    return out


def sampled_product(
    a: Tensor, b: Tensor, crow: Tensor, col: Tensor, block_rows: int, block_columns: int
) -> Tensor:
    if _is_quicker_dense(a, crow, col, b.shape[-1]):
        return gather_values(dense_outer(a, b), crow, col)
    row, col = entry_rows(crow, len(col)), col.long()
    out = a.new_empty(len(col))
    a, b = _by_feature(a), _by_feature(b)
    for run in _runs(len(col), a.shape[1]):
        out[run] = (a.index_select(0, row[run]) * b.index_select(0, col[run])).sum(1)
    return out


def sparse_product_backward(
    grad: Tensor, x: Tensor, values: Tensor, crow: Tensor, col: Tensor, block_rows: int, block_columns: int
) -> tuple[Tensor, Tensor]:
    return (
        sparse_product(grad, values, None, crow, col, x.shape[-1], block_rows, block_columns, True),
        sampled_product(grad, x, crow, col, block_rows, block_columns),
    )


def scatter_values(values: Tensor, crow: Tensor, col: Tensor, columns: int) -> Tensor:
    return values.new_zeros(len(crow) - 1, columns).index_put_(
        (entry_rows(crow, len(col)), col.long()), values
    )


def gather_values(dense: Tensor, crow: Tensor, col: Tensor) -> Tensor:
    return dense[entry_rows(crow, len(col)), col.long()]
