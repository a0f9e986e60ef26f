"""At most two entries in each four inputs: cuSPARSELt multiplies on sparse tensor cores."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ....runtime.gpu.graphs import is_capturing
from ....runtime.gpu.launch import aligned
from ....runtime.torch_compat import cusparselt_compress, cusparselt_mm
from ...products import as_matrix
from . import dense
from .matrix import Matrix

SIDES = 16  # cuSPARSELt takes weights whose sides are multiples of this
_SAMPLES = 8  # and batches of this
_UNKNOWN = -1


def has_cusparselt(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.backends.cusparselt.is_available()


def fullest_groups(matrix: Matrix) -> Tensor:
    """int8: the most entries in four neighbours of a row, and of a column."""
    present = dense.scatter(matrix.col.new_ones(matrix.nnz, dtype=torch.float16), matrix)
    in_rows, in_columns = present.view(matrix.rows, -1, 4).sum(2), present.view(-1, 4, matrix.columns).sum(1)
    return torch.stack([in_rows.amax(), in_columns.amax()]).to(torch.int8)


def _sent_to_host(col: Tensor, crow: Tensor, columns: int) -> Tensor:
    """`fullest_groups`, which is unknown until the GPU has counted and copied it."""
    if is_capturing(col):
        return torch.full((2,), _UNKNOWN, device="cpu")
    on_host = torch.full((2,), _UNKNOWN, dtype=torch.int8, device="cpu", pin_memory=col.is_cuda)
    waits = torch.are_deterministic_algorithms_enabled()  # or which call first knows would depend on timing
    return on_host.copy_(fullest_groups(Matrix(crow, col, columns)), non_blocking=not waits)


def is_two_four(matrix: Matrix, transposed: bool) -> bool:
    """False until the answer has arrived."""
    return has_cusparselt(matrix.col) and 0 <= matrix.plan(_sent_to_host).tolist()[transposed] <= 2


def compress(values: Tensor, matrix: Matrix, transposed: bool) -> Tensor:
    weight = dense.scatter(values, matrix)
    return cusparselt_compress(weight.T.contiguous() if transposed else weight)


def multiply(x: Tensor, compressed: Tensor, bias: Tensor | None) -> Tensor:
    flat = as_matrix(x)
    if spare := -len(flat) % _SAMPLES:
        flat = pad(flat, (0, 0, 0, spare))
    bias = None if bias is None else aligned(bias)
    out = cusparselt_mm(compressed, aligned(flat).T, bias, transpose_result=True)
    return out.resize_(*x.shape[:-1], out.shape[1])  # autograd would refuse writes to a view
