"""Products with sparse activations on the C++ kernels."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from ...runtime.extension import Kernels, kernels
from ...runtime.op import contiguous
from ..dense.libraries import library_linear
from ..machine import machine_of
from ..products import as_matrix, dense_outer, dense_product, new_output
from ..selection.cpu import select_winners
from . import encoder, screening

# Rough cycles: for a winner in each kernel, whatever the features, and for a call of torch's product.
_PRODUCT, _DOTS, _OUTER, _TORCH_CALL = 3, 7, 21, 170_000
_SLOW_MKL = 1.15  # for a vector of multiply-adds


def batch_and_k(indices: Tensor) -> tuple[int, int]:
    *leading, k = indices.shape
    return math.prod(leading), k


def topk_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, k: int, relu: bool, dead: Tensor | None, dead_k: int
) -> tuple[Tensor, Tensor]:
    if dead is None and (count := screening.candidates_needed(x, weight, k)):
        values, indices = screening.screened_topk(as_matrix(x), weight, bias, k, relu, count)
        return encoder.joined([values], x), encoder.joined([indices], x)
    if dead is None and encoder.fits_one_chunk(x, weight):
        return select_winners(library_linear(x, weight, bias), None, k, relu)
    return encoder.topk_product(x, weight, bias, k, relu, dead, dead_k)


def winners_product(
    values: Tensor, indices: Tensor, weight: Tensor, bias: Tensor | None, sparse_grad: bool
) -> Tensor:
    batch, k = batch_and_k(indices)
    units, features = weight.shape
    if _dense_pays(kernels(), _PRODUCT, values.dtype, batch, k, units, features):
        out = dense_product(_to_dense(values, indices, units), weight, bias, True)
        if _is_unspoiled(out):
            return out
    out = new_output(values, features)
    inputs = values.contiguous(), indices.contiguous(), weight.contiguous(), contiguous(bias)
    kernels().winners_product(*inputs, batch, k, units, features, out)
    return out


def winners_dots(a: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    units, features = weight.shape
    sizes = *batch_and_k(indices), units, features
    out = a.new_empty(indices.shape)
    if _dense_pays(kernels(), _DOTS, a.dtype, *sizes):
        kernels().winners_of_dense(
            dense_product(a, weight, None, False), indices.contiguous(), *sizes[:3], out
        )
    else:
        kernels().winners_dots(a.contiguous(), indices.contiguous(), weight.contiguous(), *sizes, out)
    return out


def winners_outer(values: Tensor, indices: Tensor, a: Tensor, units: int) -> Tensor:
    sizes = *batch_and_k(indices), units, a.shape[-1]
    if a.shape[-1] > 1 and _dense_pays(kernels(), _OUTER, values.dtype, *sizes):
        out = dense_outer(_to_dense(values, indices, units), a)
        if _is_unspoiled(out):
            return out
    out = values.new_empty(sizes[2:])
    kernels().winners_outer(values.contiguous(), indices.contiguous(), a.contiguous(), *sizes, out)
    return out


@lru_cache(maxsize=4096)
def _dense_pays(
    extension: Kernels, per_winner: int, dtype: torch.dtype, batch: int, k: int, units: int, features: int
) -> bool:
    """Whether so many units win that torch's product on whole rows takes fewer cycles."""
    machine = machine_of(extension, dtype)
    vectors = math.ceil(features / machine.lanes)
    sparse = batch * k * (per_winner + 1.05 * vectors + min(vectors, 16) * dtype.itemsize / 8)
    moved = batch * (2 * k + units + 4 * vectors) + units * vectors * 2 * dtype.itemsize
    dense = _TORCH_CALL + moved + batch * units * vectors * (_SLOW_MKL if machine.slow_mkl else machine.dense)
    return features > 0 and dense < sparse


def _to_dense(values: Tensor, indices: Tensor, units: int) -> Tensor:
    dense = new_output(values, units)
    kernels().winners_to_dense(values.contiguous(), indices.contiguous(), *batch_and_k(indices), units, dense)
    return dense


def _is_unspoiled(out: Tensor) -> bool:
    """A loser's zero times an infinity or NaN would spoil a whole column, and so the first row."""
    return math.isfinite(as_matrix(out)[0].sum(dtype=torch.float32))
