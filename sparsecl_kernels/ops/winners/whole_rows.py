"""From winners to dense rows, and back. Each is the other's gradient.

`lengths` is that of `RaggedWinners`, or None for `Winners`.
"""

from typing import Any

from torch import Tensor

from ...runtime.op import Op
from .products import FAMILY, Gradients


def _new_rows(values: Tensor, indices: Tensor, lengths: Tensor | None, width: int) -> Tensor:
    return values.new_empty((*(indices.shape[:-1] if lengths is None else lengths.shape), width))


def _save_places(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.width = inputs[0].shape[-1]


def _to_rows_backward(ctx: Any, grad: Tensor) -> Gradients:
    return winners_of_rows(grad, *ctx.saved_tensors), None, None, None


def _of_rows_backward(ctx: Any, grad: Tensor) -> Gradients:
    return winners_to_rows(grad, *ctx.saved_tensors, ctx.width), None, None


# The winners' `to_dense()`.
winners_to_rows: Op = Op(
    FAMILY,
    "winners_to_rows(Tensor values, Tensor indices, Tensor? lengths, SymInt width) -> Tensor",
    _new_rows,
    _save_places,
    _to_rows_backward,
)
# The elements of `rows` at the winners' places.
winners_of_rows: Op = Op(
    FAMILY,
    "winners_of_rows(Tensor rows, Tensor indices, Tensor? lengths) -> Tensor",
    lambda rows, indices, lengths: rows.new_empty(indices.shape),
    _save_places,
    _of_rows_backward,
)
