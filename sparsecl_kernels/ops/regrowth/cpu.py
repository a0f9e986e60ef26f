"""Regrowth on the C++ kernels."""

from torch import Tensor

from ...runtime.extension import kernels
from . import new_indices, reference
from .shuffle import half_widths


def topk_gradient(x: Tensor, grad: Tensor, crow: Tensor, col: Tensor, k: int) -> Tensor:
    if not len(x):
        return reference.topk_gradient(x, grad, crow, col, k)
    out, (batch, columns) = new_indices(x, k), x.shape
    tensors = x.contiguous(), grad.contiguous(), crow.contiguous(), col.contiguous()
    kernels().topk_gradient(*tensors, batch, columns, k, out)
    return out


def random_absent(keys: Tensor, crow: Tensor, col: Tensor, columns: int, k: int) -> Tensor:
    out, widths = new_indices(keys, k), half_widths((len(crow) - 1) * columns - len(col))
    kernels().random_absent(keys.contiguous(), crow.contiguous(), col.contiguous(), columns, *widths, k, out)
    return out
