"""Weights of which a batch reads only some rows: their checks, and gradients that hold just those rows."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.backend import backend_module
from ...runtime.checks import check_device, check_floating
from ...runtime.extension import kernels
from ...runtime.op import is_transformed, new_like
from ...runtime.torch_compat import may_autocast, may_intercept_ops, unchecked_sparse_rows
from ..products import autocast

_UNITS_WORTH_A_SORTED_INDEX = 4096


def table_operands(values: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, Any, torch.dtype]:
    """Winners' values and a bias in the weight's dtype, and the dtype that their product must be given.

    Autocast leaves the weight as it is: a cast would read every row, and cannot pass back a sparse gradient.
    """
    dtype, cast = values.dtype, False
    if may_autocast():
        dtype = autocast(values.new_empty(0))[0].dtype
        cast = (
            dtype is not torch.float64
            and not values.is_meta
            and torch.is_autocast_enabled(values.device.type)
        )
    for name, each in ("weight", weight), ("bias", bias):
        if each is not None:
            check_floating(name, each)
            check_device(name, each, "winners", values)
            if each.dtype is not values.dtype and not cast:
                raise TypeError(
                    f"{name} must have the winners' dtype, {values.dtype}, outside autocast; got {each.dtype}"
                )
    if cast:
        values, bias = values.to(weight.dtype), None if bias is None else bias.to(weight.dtype)
    return values, bias, dtype


def is_transposed(weight: Tensor) -> bool:
    """Whether a CPU's weight lies column by column, as `linear.weight.T` does. A GPU turns one quickly."""
    return weight.is_cpu and not weight.is_contiguous() and weight.stride(0) < weight.stride(1)


def new_table(like: Tensor, units: int, features: int, transposed: bool) -> Tensor:
    """Uninitialised `(units, features)`, row by row or column by column."""
    return like.new_empty_strided((units, features), (1, units) if transposed else (features, 1))


def distinct_rows(indices: Tensor, units: int) -> tuple[Tensor, Tensor]:
    """The `rows` that `indices` name, ascending, and `slots` such that `rows[slots]` is `indices`."""
    if not indices.is_cpu or type(indices) is not Tensor:
        return padded_rows(indices, units)
    count = indices.numel()
    wrapped = is_transformed() or may_intercept_ops()
    if units > _UNITS_WORTH_A_SORTED_INDEX * count or wrapped or backend_module(indices) != "cpu":
        return indices.unique(return_inverse=True)
    rows, slots = indices.new_empty(count), new_like(indices)
    return rows.resize_(kernels().distinct_rows(indices.contiguous(), units, rows, slots)), slots


def padded_rows(indices: Tensor, units: int) -> tuple[Tensor, Tensor]:
    """The same without synchronising: the last row repeats, up to the most that there could be."""
    ordered, order = indices.flatten().clamp(0, units - 1).sort()
    ranks = (ordered != ordered.roll(1)).long()
    ranks = ranks.cumsum(0) - ranks[:1]
    rows = ordered[-1:].repeat(torch.sym_min(units, ordered.shape[0])).scatter(0, ranks, ordered)
    slots = torch.empty_like(ranks).scatter(0, order, ranks).view(indices.shape)
    return rows, slots


def row_sparse(rows: Tensor, values: Tensor, units: int) -> Tensor:
    """A sparse `(units, features)` tensor with `values` in `rows`, like a sparse embedding's gradient."""
    # Before 2.13, `torch.sparse_coo_tensor` warns that it checks nothing, whatever it is told.
    return unchecked_sparse_rows(rows, values, (units, values.shape[1]))
