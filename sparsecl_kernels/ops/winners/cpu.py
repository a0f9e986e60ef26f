"""Products with sparse activations on the C++ kernels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.bits import word_count
from ...runtime.extension import kernels
from ...runtime.op import contiguous
from ..dense.libraries import library_linear, library_outer, library_product, row_major
from ..products import as_matrix
from ..selection.cpu import select_winners
from . import costs, encoder, ragged_encoder, screening
from .costs import DENSE, DOTS, OUTER, PRODUCT
from .encoder import magnitude_product as magnitude_product
from .ragged_encoder import Ragged
from .rows import is_transposed, new_table


def batch_and_k(indices: Tensor) -> tuple[int, int]:
    *leading, k = indices.shape
    return math.prod(leading), k


def topk_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, k: int, relu: bool, dead: Tensor | None, dead_k: int
) -> tuple[Tensor, Tensor]:
    if dead is not None:
        return _with_dead_units(x, weight, bias, k, relu, dead, dead_k)
    if count := screening.candidates_needed(x, weight, k):
        values, indices = screening.screened_topk(as_matrix(x), row_major(weight), bias, k, relu, count)
        return encoder.joined([values], x), encoder.joined([indices], x)
    if encoder.fits_one_chunk(x, weight):
        return select_winners(library_linear(x, weight, bias), None, k, relu)
    return encoder.topk_product(x, weight, bias, k, relu, None, 0)


def _with_dead_units(
    x: Tensor, weight: Tensor, bias: Tensor | None, k: int, relu: bool, dead: Tensor, dead_k: int
) -> tuple[Tensor, Tensor]:
    """Few dead units take a product of their own, so that the others can be screened, or skipped at k=0."""
    wanted = dead.clone()
    wanted[:dead_k] = True  # the lowest units fill a selection among too few
    units = wanted.nonzero()[:, 0]
    if k and (3 * len(units) > len(weight) or not screening.candidates_needed(x, weight, k)):
        return encoder.topk_product(x, weight, bias, k, relu, dead, dead_k)
    own_bias = None if bias is None else bias[units]
    values, places = encoder.topk_product(
        x, weight.index_select(0, units), own_bias, 0, relu, dead[units], dead_k
    )
    if not k:
        return values, units[places]
    best = topk_product(x, weight, bias, k, relu, None, 0)
    return torch.cat([best[0], values], -1), torch.cat([best[1], units[places]], -1)


def batch_topk_product(x: Tensor, weight: Tensor, bias: Tensor | None, k: int) -> Ragged:
    if count := screening.candidates_needed(x, weight, k):
        return screening.screened_largest(as_matrix(x), row_major(weight), bias, k, count).ragged(
            x, len(weight)
        )
    return ragged_encoder.batch_topk_product(x, weight, bias, k)


def threshold_product(x: Tensor, weight: Tensor, bias: Tensor | None, thresholds: Tensor) -> Ragged:
    if screening.few_would_pass(matrix := as_matrix(x), weight, bias, thresholds):
        return screening.screened_above(matrix, row_major(weight), bias, thresholds).ragged(x, len(weight))
    return ragged_encoder.threshold_product(x, weight, bias, thresholds)


def passing(scores: Tensor, thresholds: Tensor, magnitude: bool) -> Tensor:
    rows, columns = batch_and_k(scores)
    marks = scores.new_empty(rows, word_count(columns), dtype=torch.int32)
    starts = scores.new_empty(rows + 1, dtype=torch.int64)
    inputs = scores.contiguous(), thresholds.contiguous()
    positions = starts.new_empty(kernels().mark_passing(*inputs, rows, columns, magnitude, marks, starts))
    kernels().list_marked(marks, starts, rows, columns, positions)
    return positions


def ragged_product(
    values: Tensor,
    indices: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sparse_grad: bool,
    lengths: Tensor | None = None,
) -> Tensor:
    (leading, batch, k), (units, features) = _rows(indices, lengths), weight.shape
    winners = values.contiguous(), indices.contiguous(), contiguous(lengths)
    if _dense_pays(PRODUCT, values.dtype, batch, k, units, features):
        out = library_product(_to_dense(*winners, leading, units), weight, bias, True)
        if _is_unspoiled(out):
            return out
    out, (table, transposed) = values.new_empty(*leading, features), _in_place(weight)
    kernels().winners_product(*winners, table, contiguous(bias), batch, units, features, transposed, out)
    return out


def ragged_dots(a: Tensor, indices: Tensor, weight: Tensor, lengths: Tensor | None = None) -> Tensor:
    (_, batch, k), (units, features) = _rows(indices, lengths), weight.shape
    out, places = a.new_empty(indices.shape), (indices.contiguous(), contiguous(lengths))
    if _dense_pays(DOTS, a.dtype, batch, k, units, features):
        kernels().winners_of_dense(library_product(a, weight, None, False), *places, batch, units, out)
    else:
        table, transposed = _in_place(weight)
        kernels().winners_dots(a.contiguous(), *places, table, batch, units, features, transposed, out)
    return out


def ragged_outer(
    values: Tensor,
    indices: Tensor,
    a: Tensor,
    units: int,
    transposed: bool = False,
    lengths: Tensor | None = None,
) -> Tensor:
    (leading, batch, k), features = _rows(indices, lengths), a.shape[-1]
    winners = values.contiguous(), indices.contiguous(), contiguous(lengths)
    if _dense_pays(OUTER, values.dtype, batch, k, units, features):
        dense = _to_dense(*winners, leading, units)
        out = library_outer(a, dense).T if transposed else library_outer(dense, a)
        if _is_unspoiled(out):
            return out
    out = new_table(values, units, features, transposed)
    kernels().winners_outer(
        *winners, a.contiguous(), batch, units, features, transposed, out.T if transposed else out
    )
    return out


# Without lengths, the kernels give each row an equal share of the winners.
winners_product, winners_dots, winners_outer = ragged_product, ragged_dots, ragged_outer


def _rows(indices: Tensor, lengths: Tensor | None) -> tuple[Sequence[int], int, int]:
    """The leading dimensions, the number of rows, and their mean number of winners."""
    if lengths is None:
        *leading, k = indices.shape
        return leading, math.prod(leading), k
    return lengths.shape, lengths.numel(), indices.numel() // max(lengths.numel(), 1)


def _in_place(weight: Tensor) -> tuple[Tensor, bool]:
    """The weight as it lies in memory, and whether that is its transpose."""
    return (weight.T.contiguous(), True) if is_transposed(weight) else (weight.contiguous(), False)


def _dense_pays(product: str, dtype: torch.dtype, *sizes: int) -> bool:
    return costs.winners_linear.choose(kernels(), torch.get_num_threads(), dtype, product, *sizes) is DENSE


def _to_dense(
    values: Tensor, indices: Tensor, lengths: Tensor | None, leading: Sequence[int], units: int
) -> Tensor:
    dense = values.new_empty(*leading, units)
    kernels().winners_to_dense(values, indices, lengths, math.prod(leading), units, dense)
    return dense


def _is_unspoiled(out: Tensor) -> bool:
    """A loser's zero times an infinity or NaN would spoil a whole column, and so the first row."""
    return math.isfinite(as_matrix(out)[0].sum(dtype=torch.float32))
