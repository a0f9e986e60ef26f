"""At most two entries in each four inputs: cuSPARSELt multiplies on sparse tensor cores."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ....runtime.gpu.launch import aligned
from ....runtime.torch_compat import cusparselt_compress, cusparselt_mm
from . import dense
from .matrix import Matrix

SIDES = 16  # cuSPARSELt takes weights whose sides are multiples of this
_SAMPLES = 8  # and batches of this
_UNKNOWN = -1


def _has_cusparselt(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.backends.cusparselt.is_available()


def _fullest_groups(col: Tensor, crow: Tensor, columns: int) -> Tensor:
    """The most entries in four neighbours of a row, and of a column, on the host once the GPU has counted."""
    if col.is_cuda and torch.cuda.is_current_stream_capturing():
        return torch.full((2,), _UNKNOWN, device="cpu")
    matrix = Matrix(crow, col, columns)
    present = dense.scatter(col.new_ones(len(col), dtype=torch.float16), matrix)
    counts = present.view(matrix.rows, -1, 4).sum(2).amax(), present.view(-1, 4, columns).sum(1).amax()
    on_host = torch.full((2,), _UNKNOWN, dtype=torch.int8, device="cpu", pin_memory=col.is_cuda)
    waits = torch.are_deterministic_algorithms_enabled()  # or which call first knows would depend on timing
    return on_host.copy_(torch.stack(counts).to(torch.int8), non_blocking=not waits)


def is_two_four(matrix: Matrix, transposed: bool) -> bool:
    """False until the answer has arrived."""
    return _has_cusparselt(matrix.col) and 0 <= matrix.plan(_fullest_groups).tolist()[transposed] <= 2


def compress(values: Tensor, matrix: Matrix, transposed: bool) -> Tensor:
    weight = dense.scatter(values, matrix)
    return cusparselt_compress(weight.T.contiguous() if transposed else weight)


def multiply(x: Tensor, compressed: Tensor, bias: Tensor | None) -> Tensor:
    """`(batch, inputs)` to a contiguous `(batch, outputs)`, with spare rows up to a multiple of eight."""
    if spare := -len(x) % _SAMPLES:
        x = pad(x, (0, 0, 0, spare))
    return cusparselt_mm(
        compressed, aligned(x).T, None if bias is None else aligned(bias), transpose_result=True
    )
