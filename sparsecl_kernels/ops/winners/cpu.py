"""Products with sparse activations on the C++ kernels."""

import math

from torch import Tensor

from ...runtime.extension import kernels
from ...runtime.op import contiguous
from ..products import as_matrix, new_output
from . import encoder, screening


def batch_and_k(indices: Tensor) -> tuple[int, int]:
    *leading, k = indices.shape
    return math.prod(leading), k


def topk_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, k: int, relu: bool, dead: Tensor | None, dead_k: int
) -> tuple[Tensor, Tensor]:
    if dead is None and (count := screening.candidates_needed(x, weight, k)):
        values, indices = screening.screened_topk(as_matrix(x), weight, bias, k, relu, count)
        return encoder.joined([values], x), encoder.joined([indices], x)
    return encoder.topk_product(x, weight, bias, k, relu, dead, dead_k)


def winners_product(
    values: Tensor, indices: Tensor, weight: Tensor, bias: Tensor | None, sparse_grad: bool
) -> Tensor:
    out = new_output(values, weight.shape[1])
    inputs = values.contiguous(), indices.contiguous(), weight.contiguous(), contiguous(bias)
    kernels().winners_product(*inputs, *batch_and_k(indices), *weight.shape, out)
    return out


def winners_dots(a: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    out = a.new_empty(indices.shape)
    inputs = a.contiguous(), indices.contiguous(), weight.contiguous()
    kernels().winners_dots(*inputs, *batch_and_k(indices), *weight.shape, out)
    return out


def winners_outer(values: Tensor, indices: Tensor, a: Tensor, units: int) -> Tensor:
    out = values.new_empty((units, a.shape[-1]))
    inputs = values.contiguous(), indices.contiguous(), a.contiguous()
    kernels().winners_outer(*inputs, *batch_and_k(indices), *out.shape, out)
    return out
