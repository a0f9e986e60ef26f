"""Sparse activations: k values a row, and where they stand."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..runtime.checks import check_device, check_floating, check_integer, check_tensor
from ..runtime.torch_compat import GetAttrKey, are_transforms_active, register_pytree_node


@dataclass(init=False, repr=False, eq=False)  # FSDP looks for tensors in dataclasses, and not in pytrees
class Winners:
    """Rows of `width` units, each held as k `values` `(..., k)` at the int64 `indices` `(..., k)`.

    Values at a repeated index add up. The tensors are not copied, so gradients flow through `values`.
    """

    values: Tensor
    indices: Tensor
    width: int

    def __init__(self, values: Tensor, indices: Tensor, width: int) -> None:
        check_floating("values", values)
        check_tensor("indices", indices)
        if indices.dtype is not torch.int64:
            raise TypeError(f"indices must be int64; got {indices.dtype}")
        if values.shape != indices.shape or not values.dim():
            raise ValueError(
                "values and indices must share one shape (..., k); "
                f"got {tuple(values.shape)} and {tuple(indices.shape)}"
            )
        check_device("indices", indices, "values", values)
        self.values = values
        self.indices = indices
        self.width = check_integer("width", width, 0)

    @property
    def shape(self) -> torch.Size:
        """That of the dense rows: `(..., width)`."""
        return torch.Size((*self.values.shape[:-1], self.width))

    def to_dense(self) -> Tensor:
        """`(..., width)`, zero but for the winners."""
        indices, stray = bounded_indices(self.indices, self.width)
        return self.values.new_zeros(self.shape).scatter_add_(-1, indices, spoiled(self.values, stray))

    def counts(self) -> Tensor:
        """int64 `(width,)`: how often each unit wins with a value other than zero."""
        indices, stray = bounded_indices(self.indices, self.width)
        wins = self.values != 0 if stray is None else (self.values != 0) & ~stray
        return indices.new_zeros(self.width).scatter_add_(0, indices.flatten(), wins.flatten().long())

    def to(self, device: torch.device | str) -> "Winners":
        """The same winners, in the same shape, on `device`."""
        return Winners(self.values.to(device=device), self.indices.to(device=device), self.width)

    def __repr__(self) -> str:
        k, dtype, device = self.values.shape[-1], self.values.dtype, self.values.device
        return f"Winners(shape={tuple(self.shape)}, k={k}, dtype={dtype}, device='{device}')"


def bounded_indices(indices: Tensor, width: int) -> tuple[Tensor, Tensor | None]:
    """The indices, all in range. Where raising would synchronise, also which of them were not."""
    traced = torch.compiler.is_compiling() or are_transforms_active()
    if traced or not indices.is_cpu or type(indices) is not Tensor:
        bounded = indices.clamp(0, width - 1)
        return bounded, bounded != indices
    for index in map(int, indices.aminmax() if indices.numel() else ()):
        if not 0 <= index < width:
            raise IndexError(f"indices must be at least 0 and below the width, {width}; got {index}")
    return indices, None


def spoiled(values: Tensor, stray: Tensor | None) -> Tensor:
    """`values`, but NaN where `bounded_indices` found an index out of range."""
    return values if stray is None else values.masked_fill(stray, torch.nan)


def check_winners(winners: Winners, width: int) -> None:
    if not isinstance(winners, Winners):
        raise TypeError(f"winners must be Winners, as select_winners makes; got {type(winners).__name__}")
    if winners.width != width:
        raise ValueError(f"winners must have width {width}; got {winners.width}")


def _unflatten(leaves: Iterable[Tensor], width: int) -> Winners:
    """Unchecked, since `tree_map` may put anything in the leaves."""
    winners = object.__new__(Winners)
    winners.values, winners.indices = leaves
    winners.width = width
    return winners


register_pytree_node(
    Winners,
    lambda winners: ([winners.values, winners.indices], winners.width),
    _unflatten,
    serialized_type_name="sparsecl_kernels.Winners",
    flatten_with_keys_fn=lambda winners: (
        [(GetAttrKey("values"), winners.values), (GetAttrKey("indices"), winners.indices)],
        winners.width,
    ),
)
