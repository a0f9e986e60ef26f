"""Sparse activations: k values a row, and where they stand."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from ..runtime.checks import check_device, check_floating, check_integer, check_tensor
from ..runtime.torch_compat import GetAttrKey, are_transforms_active, register_pytree_node


@dataclass(init=False, repr=False, eq=False)  # FSDP looks for tensors in dataclasses, and not in pytrees
class Winners:
    """Sparse activations with k entries in each row, such as the result of a top-k selection.

    `values` and the int64 `indices` are both `(..., k)`, and stand for a dense tensor `(..., width)`. Values
    at a repeated index add up. The tensors are not copied, so gradients flow through `values`. `winners[key]`
    selects whole rows, as indexing a tensor does.

    >>> sk.Winners(torch.tensor([[5.0, 7.0]]), torch.tensor([[0, 2]]), width=4).to_dense()
    tensor([[5., 0., 7., 0.]])
    """

    values: Tensor
    indices: Tensor
    width: int

    def __init__(self, values: Tensor, indices: Tensor, width: int) -> None:
        check_floating("values", values)
        check_int64("indices", indices, values)
        if values.shape != indices.shape or not values.dim():
            raise ValueError(
                "values and indices must share one shape (..., k); "
                f"got {tuple(values.shape)} and {tuple(indices.shape)}"
            )
        self.values = values
        self.indices = indices
        self.width = check_integer("width", width, 0)

    @classmethod
    def from_dense(cls, dense: Tensor) -> "Winners":
        """The non-zeros of `dense`, `(..., width)`. The fullest row sets k, and zeros pad the others."""
        check_rows("dense", dense)
        zero = dense == 0
        k = dense.shape[-1] - int(zero.sum(-1).min()) if dense.numel() and not dense.is_meta else 0
        indices = zero.argsort(stable=True)[..., :k].sort().values
        return cls(dense.gather(-1, indices), indices, dense.shape[-1])

    @property
    def shape(self) -> torch.Size:
        """The shape of the dense tensor, `(..., width)`."""
        return torch.Size((*self.values.shape[:-1], self.width))

    def to_dense(self) -> Tensor:
        """The dense tensor `(..., width)`, which is zero wherever there is no winner."""
        indices, stray = bounded_indices(self.indices, self.width)
        return self.values.new_zeros(self.shape).scatter_add_(-1, indices, spoiled(self.values, stray))

    def counts(self) -> Tensor:
        """int64 `(width,)`: how often each unit wins with a value other than zero."""
        indices, stray = bounded_indices(self.indices, self.width)
        wins = self.values != 0 if stray is None else (self.values != 0) & ~stray
        return indices.new_zeros(self.width).scatter_add_(0, indices.flatten(), wins.flatten().long())

    def to(self, *args: Any, **kwargs: Any) -> "Winners":
        """The same winners, in the same shape, on another device or of another dtype, as in `Tensor.to`."""
        values = self.values.to(*args, **kwargs)
        return Winners(values, self.indices.to(values.device), self.width)

    def detach(self) -> "Winners":
        """Winners of the same shape and values, detached from the autograd graph."""
        return Winners(self.values.detach(), self.indices, self.width)

    def __getitem__(self, key: Any) -> "Winners":
        """Whole rows, chosen as a tensor of this shape would choose them."""
        return Winners(indexed_rows(self.values, key), indexed_rows(self.indices, key), self.width)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        k, dtype, device = self.values.shape[-1], self.values.dtype, self.values.device
        return f"Winners(shape={tuple(self.shape)}, k={k}, dtype={dtype}, device='{device}')"


def indexed_rows(rows: Tensor, key: Any) -> Tensor:
    """`rows[key]`, for a key that leaves the last dimension whole."""
    parts = key if isinstance(key, tuple) else (key,)
    reaches_last = sum(map(_dimensions_spanned, parts)) >= rows.dim() or any(
        part is Ellipsis for part in parts[:-1]
    )
    if reaches_last and not (isinstance(parts[-1], slice) and parts[-1] == slice(None)):
        raise IndexError("winners are indexed by whole rows; call to_dense() to index their units")
    return rows[key]


def _dimensions_spanned(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    if isinstance(part, slice | int | torch.SymInt):
        return 1
    index = torch.as_tensor(part)
    return index.dim() if index.dtype in (torch.bool, torch.uint8) else 1


def holds_values(tensor: Tensor) -> bool:
    """Whether a check may read the tensor: it is not traced, and reading it does not synchronise."""
    traced = torch.compiler.is_compiling() or are_transforms_active()
    return not traced and tensor.is_cpu and type(tensor) is Tensor


def bounded_indices(indices: Tensor, width: int) -> tuple[Tensor, Tensor | None]:
    """The indices, all in range. Where raising would synchronise, also which of them were not."""
    if not holds_values(indices):
        bounded = indices.clamp(0, width - 1)
        return bounded, bounded != indices
    for index in map(int, indices.aminmax() if indices.numel() else ()):
        if not 0 <= index < width:
            raise IndexError(f"indices must be at least 0 and below the width, {width}; got {index}")
    return indices, None


def spoiled(values: Tensor, stray: Tensor | None) -> Tensor:
    """`values`, but NaN where `bounded_indices` found an index out of range."""
    return values if stray is None else values.masked_fill(stray, torch.nan)


def check_rows(name: str, rows: Tensor) -> None:
    check_floating(name, rows)
    if not rows.dim():
        raise ValueError(f"{name} must have at least one dimension; got a scalar")


def check_int64(name: str, value: Tensor, values: Tensor) -> None:
    check_tensor(name, value)
    if value.dtype is not torch.int64:
        raise TypeError(f"{name} must be int64; got {value.dtype}")
    check_device(name, value, "values", values)


def check_winners(winners: Any, width: int, kinds: tuple[type, ...] = (Winners,)) -> None:
    if not isinstance(winners, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"winners must be {wanted}, as select_winners makes; got {type(winners).__name__}")
    if winners.width != width:  # type: ignore[attr-defined]
        raise ValueError(f"winners must have width {width}; got {winners.width}")  # type: ignore[attr-defined]


def register_winners(kind: type) -> None:
    """Makes a dataclass of tensors and a `width` a pytree."""
    names = [field.name for field in fields(kind) if field.name != "width"]

    def unflatten(leaves: Iterable[Tensor], width: int) -> Any:
        """Unchecked, since `tree_map` may put anything in the leaves."""
        winners: Any = object.__new__(kind)
        for name, leaf in zip(names, leaves, strict=True):
            setattr(winners, name, leaf)
        winners.width = width
        return winners

    register_pytree_node(
        kind,
        lambda winners: ([getattr(winners, name) for name in names], winners.width),
        unflatten,
        serialized_type_name=f"sparsecl_kernels.{kind.__name__}",
        flatten_with_keys_fn=lambda winners: (
            [(GetAttrKey(name), getattr(winners, name)) for name in names],
            winners.width,
        ),
    )


register_winners(Winners)
