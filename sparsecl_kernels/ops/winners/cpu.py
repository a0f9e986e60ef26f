"""Products with sparse activations on the C++ kernels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.bits import word_count
from ...runtime.extension import kernels
from ...runtime.op import contiguous
from ..dense.libraries import row_major
from ..dense.quickest import quickest_linear, quickest_outer, quickest_product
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
        return select_winners(quickest_linear(x, weight, bias), None, k, relu)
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
    count, marked = _marked(scores.contiguous(), thresholds, magnitude)
    positions = scores.new_empty(count, dtype=torch.int64)
    kernels().list_marked(*marked, positions)
    return positions


def passing_winners(scores: Tensor, thresholds: Tensor, magnitude: bool) -> Ragged:
    count, marked = _marked(scores := scores.contiguous(), thresholds, magnitude)
    starts = marked[1]
    winners = scores.new_empty(count), starts.new_empty(count), starts.new_empty(scores.shape[:-1])
    kernels().take_marked(scores, *marked, *winners)
    return winners


def _marked(
    scores: Tensor, thresholds: Tensor, magnitude: bool
) -> tuple[int, tuple[Tensor, Tensor, int, int]]:
    """How many pass; and their bits, the number before each row, and the matrix's shape."""
    rows, columns = batch_and_k(scores)
    marks = scores.new_empty(rows, word_count(columns), dtype=torch.int32)
    starts = scores.new_empty(rows + 1, dtype=torch.int64)
    count = kernels().mark_passing(scores, thresholds.contiguous(), rows, columns, magnitude, marks, starts)
    return count, (marks, starts, rows, columns)


def winners_to_rows(values: Tensor, indices: Tensor, lengths: Tensor | None, width: int) -> Tensor:
    leading, batch, _ = _rows(indices, lengths)
    out = values.new_empty(*leading, width)
    kernels().winners_to_dense(
        values.contiguous(), indices.contiguous(), contiguous(lengths), batch, width, out
    )
    return out


def winners_of_rows(rows: Tensor, indices: Tensor, lengths: Tensor | None) -> Tensor:
    out = rows.new_empty(indices.shape)
    kernels().winners_of_dense(
        rows.contiguous(), indices.contiguous(), contiguous(lengths), *batch_and_k(rows), out
    )
    return out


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
        out = quickest_product(winners_to_rows(*winners, units), weight, bias, True)
        if _is_unspoiled(out):
            return out
    out, (table, transposed) = values.new_empty(*leading, features), _in_place(weight)
    kernels().winners_product(*winners, table, contiguous(bias), batch, units, features, transposed, out)
    return out


def ragged_dots(a: Tensor, indices: Tensor, weight: Tensor, lengths: Tensor | None = None) -> Tensor:
    (_, batch, k), (units, features) = _rows(indices, lengths), weight.shape
    if _dense_pays(DOTS, a.dtype, batch, k, units, features):
        return winners_of_rows(quickest_product(a, weight, None, False), indices, lengths)
    out, (table, transposed) = a.new_empty(indices.shape), _in_place(weight)
    places = indices.contiguous(), contiguous(lengths)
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
    (_, batch, k), features = _rows(indices, lengths), a.shape[-1]
    winners = values.contiguous(), indices.contiguous(), contiguous(lengths)
    if _dense_pays(OUTER, values.dtype, batch, k, units, features):
        dense = winners_to_rows(*winners, units)
        out = quickest_outer(a, dense).T if transposed else quickest_outer(dense, a)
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


def _is_unspoiled(out: Tensor) -> bool:
    """A loser's zero times an infinity or NaN would spoil a whole column, and so the first row."""
    return kernels().is_finite(out if out.is_contiguous() else out[0].contiguous(), out.shape[-1])
