"""Layers that store only the weights that exist."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..formats.bit_mask import BitMask
from ..formats.pattern import UNSTRUCTURED, Pattern, check_csr, checked_block, from_positions
from ..formats.random_pattern import random_pattern
from ..ops.sparse import gather_values, scatter_values, sparse_linear
from ..runtime.checks import check_floating, check_fraction, check_real, check_tensor, moved
from .patterned import (
    PatternedLayer,
    checked_features,
    copy_of,
    current,
    dense_linear,
    linear_weight,
    mode_of,
    new_parameter,
    parameter_from,
)

Layer = TypeVar("Layer", bound="SparseLayer")


class SparseLayer(PatternedLayer):
    """The state of a layer whose weight, seen as `(out, everything else)`, is `values` at a `pattern`.

    The buffers are the pattern's `crow` and `col`, and `geometry`: its shape, then that of a block.
    """

    _STRUCTURE = ("crow", "col", "geometry")
    crow: Tensor
    col: Tensor
    geometry: Tensor

    def __init__(
        self,
        weight_shape: Sequence[int],
        bias: bool,
        density: float,
        block: Sequence[int] | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight_shape)
        check_fraction("density", density := check_real("density", density))
        self.values = new_parameter((0,), device, dtype)
        self._add_bias(bias, self.values)
        self.block = checked_block(block)
        self._drawn_density = density
        self._has_pattern = False
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws values, scaled to the inputs that a row really has, and a pattern if there is none."""
        if not (self._has_pattern and self._pattern_is_whole()):
            self._bind(random_pattern(self.matrix_shape, self._drawn_density, self.block, self.values.device))
            self._agree_across_shards()
        self._draw_uniform(self.values, len(self.col) / max(self.matrix_shape[0], 1))

    @property
    def pattern(self) -> Pattern:
        """Where the `values` lie in the weight, seen as a matrix."""
        buffers: dict[str, Any] = self._buffers  # a microsecond sooner than through `Module.__getattr__`
        return Pattern(buffers["crow"], buffers["col"], self.matrix_shape, self.block)

    @property
    def density(self) -> float:
        """The share of the weights that exist."""
        rows, columns = self.matrix_shape
        return len(self.col) / max(rows * columns, 1)

    @property
    def weight(self) -> Tensor:
        """A copy in the dense layer's shape. Gradients flow through it; writes to it are lost."""
        return scatter_values(self.values, self.crow, self.col, self.matrix_shape[1]).view(self.weight_shape)

    def rewire_(
        self: Layer,
        keep: Tensor | None = None,
        grow: Tensor | None = None,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> Layer:
        """Drops entries where `keep`, bool `(nnz,)`, is False, and adds zeros at `grow`, integer `(2, n)`.

        The gradient and the state of `optimizer` follow their entries and start at zero for new ones.
        `values` stays the same parameter. If its size changes, wrap the model in DDP again.
        """
        if optimizer is not None and not hasattr(optimizer, "state"):
            raise TypeError(f"optimizer must be a torch optimiser or None; got {type(optimizer).__name__}")
        if self._mesh is not None:
            raise ValueError("a layer that FSDP2 has sharded cannot be rewired; use a masked layer")
        with mode_of(self), torch.no_grad():
            self._rewire(keep, grow, optimizer)
        return self

    def _rewire(
        self, keep: Tensor | None, grow: Tensor | None, optimizer: torch.optim.Optimizer | None
    ) -> None:
        positions = self.pattern.positions()
        if keep is None:
            keep = torch.ones_like(positions, dtype=torch.bool)
        keep = moved("keep", _checked_keep(keep, len(positions)), positions.device)
        grown = positions[:0] if grow is None else _grown_positions(grow, self.matrix_shape, positions.device)
        positions, order = torch.cat([positions[keep], grown]).sort()
        if len(repeated := positions[1:][positions[1:] == positions[:-1]]):
            entry = divmod(int(repeated[0]), self.matrix_shape[1])
            raise ValueError(
                f"grow must hold distinct entries that are absent or dropped; {entry} is not one"
            )
        pattern = from_positions(positions, self.matrix_shape, self.block)

        def carried(tensor: Tensor) -> Tensor:
            return torch.cat([tensor[keep], tensor.new_zeros(len(grown))])[order]

        values, grad = carried(self.values), None if self.values.grad is None else carried(self.values.grad)
        state = optimizer.state.get(self.values, {}) if optimizer is not None else {}
        for name, entry in state.items():
            if isinstance(entry, Tensor) and entry.shape == keep.shape:
                state[name] = carried(entry)
        self._bind(pattern)
        self.values.copy_(values).grad = grad

    def _bind(self, pattern: Pattern) -> None:
        """Switches to `pattern`. If its size is new, `values` are zeros."""
        pattern = pattern.to(self.values.device)
        geometry = torch.tensor([*pattern.shape, *(pattern.block or UNSTRUCTURED)], device=pattern.device)
        for name, buffer in zip(self._STRUCTURE, (pattern.crow, pattern.col, geometry), strict=True):
            self.register_buffer(name, buffer)
        self.block = pattern.block
        self._has_pattern = not geometry.is_meta
        if self.values.shape != (pattern.nnz,):
            _resize(self.values, pattern.nnz)

    def _adopt(self: Layer, dense: nn.Module, mask: Tensor | BitMask | None, block: Any = None) -> Layer:
        """Takes the weights of a dense layer under `mask`: by default, the blocks that hold a non-zero."""
        weight = current(dense, "weight")
        check_floating("the layer's weight", weight)
        matrix = weight.detach().reshape(self.matrix_shape)
        if mask is None:
            mask = _whole_blocks(matrix != 0, *(checked_block(block) or UNSTRUCTURED))
        else:
            mask = mask.to_bool() if isinstance(mask, BitMask) else mask
            check_tensor("mask", mask)
            if mask.shape not in (weight.shape, matrix.shape):
                raise ValueError(
                    f"mask must have the weight's shape, {self.weight_shape}; got {tuple(mask.shape)}"
                )
        pattern = Pattern.from_mask(moved("mask", mask.reshape(matrix.shape), matrix.device), block)
        self.values = parameter_from(gather_values(matrix, pattern.crow, pattern.col), weight)
        self.bias = copy_of(current(dense, "bias"))
        self._bind(pattern)
        self._drawn_density = self.density
        return self.train(dense.training)

    def _dense_parameter(self) -> nn.Parameter:
        return parameter_from(self.weight.detach(), self.values)

    def _pattern_is_whole(self) -> bool:
        """`to_empty` leaves garbage in the buffers."""
        try:
            check_csr(self.crow, self.col, *self.matrix_shape)
        except ValueError:
            return False
        return self.geometry.tolist() == [*self.matrix_shape, *(self.block or UNSTRUCTURED)]

    def _checked_pattern(self, structure: dict[str, Tensor]) -> Pattern:
        crow, col, geometry = (structure[name] for name in self._STRUCTURE)
        check_tensor("geometry", geometry)
        if geometry.is_meta:
            return Pattern(crow, col, self.matrix_shape, self.block)
        if geometry.shape != (4,) or tuple(geometry[:2].tolist()) != self.matrix_shape:
            raise ValueError(
                f"geometry must be {self.matrix_shape}, then a block's size; got {geometry.tolist()}"
            )
        return Pattern.from_csr(crow, col, self.matrix_shape, geometry[2:].tolist())

    def _take_structure(self, structure: dict[str, Tensor]) -> None:
        pattern = self._checked_pattern(structure)
        if self._mesh is not None and pattern.nnz != len(self.col):
            raise ValueError(
                f"a sharded layer must have the first rank's number of values, {pattern.nnz}; "
                f"got {len(self.col)}. Build the model from one seed or one checkpoint"
            )
        self._bind(pattern)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._has_pattern &= not self.col.is_meta
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        """Takes a pattern of any size. Values mean nothing without it, so the two load together."""
        names = ("values", *self._STRUCTURE)
        given = {name: state[prefix + name] for name in names if prefix + name in state}
        if given:
            if missing := [prefix + name for name in names if name not in given]:
                raise ValueError(f"a sparse layer's values and pattern load together; {missing} are missing")
            try:
                with mode_of(self):
                    pattern = self._checked_pattern(given)
                check_floating("values", given["values"])
                if given["values"].shape != (pattern.nnz,):
                    raise ValueError(
                        f"values must have shape ({pattern.nnz},); got {tuple(given['values'].shape)}"
                    )
            except (TypeError, ValueError) as error:
                raise ValueError(f"cannot load the sparse layer {prefix[:-1]!r}: {error}") from error
            with mode_of(self):
                self._bind(pattern)
            state.update({prefix + "crow": pattern.crow, prefix + "col": pattern.col})
            state[prefix + "geometry"] = given["geometry"].to(torch.int64, copy=True)
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        if given:
            self._has_pattern = not self.col.is_meta

    def _describe_pattern(self) -> str:
        return f"density={self.density:.4g}" + (f", block={self.block}" if self.block else "")


class SparseLinear(SparseLayer):
    """`torch.nn.Linear` with only a fraction of its weights, in memory and time that grow with that fraction.

    Each output gets `max(1, round(density * in_features))` random inputs, or with `block=(rows, columns)`
    whole blocks, cut off at the edges. Maps `(..., in_features)` to `(..., out_features)`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        density: float,
        block: Sequence[int] | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        in_features, out_features = checked_features(in_features, out_features)
        super().__init__((out_features, in_features), bias, density, block, device, dtype)
        self.in_features, self.out_features = in_features, out_features

    @classmethod
    def from_dense(
        cls, linear: nn.Linear, mask: Tensor | BitMask | None = None, block: Sequence[int] | None = None
    ) -> "SparseLinear":
        """A copy of `linear` under `mask`, `(out, in)`: by default its non-zeros, or their whole blocks."""
        out_features, in_features = linear_weight(linear).shape
        return cls(in_features, out_features, density=0, device="meta")._adopt(linear, mask, block)

    def to_dense(self) -> nn.Linear:
        """A copy, with zeros for the absent weights."""
        return dense_linear(self._dense_parameter(), self.bias, self.training)

    def forward(self, input: Tensor) -> Tensor:
        return sparse_linear(input, self.values, self.pattern, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {self._describe_pattern()}"


def _resize(parameter: nn.Parameter, count: int) -> None:
    """Keeps the object, which optimisers hold. `swap_tensors` would too, but refuses after a compile."""
    zeros = parameter.new_zeros(count)
    parameter.grad = None
    # Autograd forgets the old shape, which a live graph would keep, only when the dtype changes.
    parameter.data = zeros.new_empty(0, dtype=torch.complex64)
    parameter.data = zeros


def _whole_blocks(mask: Tensor, height: int, width: int) -> Tensor:
    """`mask` grown to the blocks that it touches."""
    if (height, width) == UNSTRUCTURED:
        return mask
    row, col = (torch.arange(size, device=mask.device) for size in mask.shape)
    touched = mask.new_zeros(len(row) // height + 1, len(col) // width + 1)
    kept_row, kept_col = mask.nonzero().T
    touched[kept_row // height, kept_col // width] = True
    return touched[row // height][:, col // width]


def _checked_keep(keep: Tensor, nnz: int) -> Tensor:
    check_tensor("keep", keep)
    if keep.dtype is not torch.bool:
        raise TypeError(f"keep must be a bool tensor; got {keep.dtype}")
    if keep.shape != (nnz,):
        raise ValueError(f"keep must have shape ({nnz},), like values; got {tuple(keep.shape)}")
    return keep


def _grown_positions(grow: Tensor, shape: tuple[int, int], device: torch.device) -> Tensor:
    check_tensor("grow", grow)
    if grow.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"grow must be int32 or int64; got {grow.dtype}")
    if grow.dim() != 2 or len(grow) != 2:
        raise ValueError(f"grow must have shape (2, n); got {tuple(grow.shape)}")
    row, col = moved("grow", grow, device).long()
    if (outside := (row < 0) | (row >= shape[0]) | (col < 0) | (col >= shape[1])).any():
        raise IndexError(f"grow must lie inside {shape}; got {tuple(grow[:, outside][:, 0].tolist())}")
    return row * shape[1] + col
