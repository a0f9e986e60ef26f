"""Layers that store only the weights that exist."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from ..formats.bit_mask import BitMask
from ..formats.packing import unpack_pattern
from ..formats.pattern import UNSTRUCTURED, Pattern, checked_block, rewired
from ..formats.random_pattern import random_pattern
from ..formats.sparse_matrices import entries_of
from ..interop.layouts import Layout
from ..interop.optimizers import catch_up, settle_optimizers
from ..interop.parameters import Move, announce, relay_
from ..interop.taps import tapped
from ..ops.sparse import gather_values, scatter_values, sparse_linear
from ..runtime.checks import check_floating, check_fraction, check_real, check_tensor, moved
from .parts import (
    checked_features,
    copy_of,
    current,
    dense_linear,
    linear_weight,
    mode_of,
    new_parameter,
    parameter_from,
)
from .patterned import Structure, StructureTensor
from .weight import WeightedLayer

Layer = TypeVar("Layer", bound="SparseLayer")


class SparseLayer(WeightedLayer):
    """The state of a layer whose weight, seen as `(out, everything else)`, is `values` at a `pattern`.

    Its structure is the pattern's `crow` and `col`, and `geometry`: its shape, then that of a block.
    """

    _STRUCTURE = ("crow", "col", "geometry")
    _STORED = "values"
    crow, col, geometry = StructureTensor(), StructureTensor(), StructureTensor()
    _tap: Tensor | None = None  # set while a method wants the gradient of the absent weights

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
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws new values, scaled to the sparse fan-in, and a pattern if the layer has none."""
        if not self._has_structure:
            pattern = random_pattern(self.matrix_shape, self._drawn_density, self.block, self.values.device)
            self._start_with(pattern)
            self._agree_across_shards()
        self._draw_uniform(self.values, self._nnz / max(self.matrix_shape[0], 1))

    @property
    def pattern(self) -> Pattern:
        """Where the `values` lie in the weight, seen as a matrix."""
        self._check()
        structure = self._structure
        return Pattern(structure["crow"], structure["col"], self.matrix_shape, self.block)

    @property
    def density(self) -> float:
        """The share of the weights that exist."""
        rows, columns = self.matrix_shape
        return self._nnz / max(rows * columns, 1)

    @property
    def _nnz(self) -> int:
        return len(self._structure["col"])

    @property
    def _layout(self) -> Layout:
        return Layout(self.weight_shape, self._pattern_of(self._structure))

    def _pattern_of(self, structure: Structure) -> Pattern:
        return Pattern(structure["crow"], structure["col"], self.matrix_shape, self.block)

    def _applied_weight(self) -> Tensor:
        pattern = self.pattern
        return scatter_values(self.values, pattern.crow, pattern.col, pattern.shape[1]).view(
            self.weight_shape
        )

    def _kept_part(self, weight: Tensor) -> Tensor:
        pattern = self.pattern
        return gather_values(weight.reshape(pattern.shape), pattern.crow, pattern.col)

    def _is_kept(self) -> Tensor:
        return self.pattern.to_mask().view(self.weight_shape)

    def rewire_(
        self: Layer,
        keep: Tensor | None = None,
        grow: Tensor | None = None,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> Layer:
        """Drops the entries where `keep`, bool `(nnz,)`, is False, and adds zero-valued ones at `grow`.

        `grow` is an integer tensor `(2, n)` of rows and columns. `values` stays the same Parameter. Its
        gradient, its state in every optimiser and any importances move with their entries, and start at zero
        for new ones. That happens even if `optimizer` is not given. If the number of entries changes, wrap
        the model in DDP again.
        """
        if optimizer is not None and not hasattr(optimizer, "state"):
            raise TypeError(f"optimizer must be a torch optimiser or None; got {type(optimizer).__name__}")
        if self._mesh is not None:
            raise ValueError("a layer that FSDP2 has sharded cannot be rewired; use a masked layer")
        with mode_of(self), torch.no_grad():
            if optimizer is not None:
                catch_up(getattr(optimizer, "optimizer", optimizer))  # accelerate wraps the real one
            self._rewire(keep, grow, self.block)
        return self

    def _rewire(self, keep: Tensor | None, grow: Tensor | None, block: Sequence[int] | None) -> None:
        settle_optimizers()
        device = self.pattern.device
        if keep is None:
            keep = torch.ones(self._nnz, dtype=torch.bool, device=device)
        keep = moved("keep", _checked_keep(keep, self._nnz), device)
        grow = torch.empty(2, 0, dtype=torch.int64, device=device) if grow is None else grow
        pattern, source, is_new = rewired(
            self.pattern, keep, _grown_positions(grow, self.matrix_shape, device), block
        )

        def carry(tensor: Tensor) -> Tensor:
            if not len(tensor):
                return tensor.new_zeros(pattern.nnz)
            return tensor.index_select(0, source.to(tensor.device)).masked_fill_(is_new.to(tensor.device), 0)

        self._switch(
            _structure_of(pattern), Move(self._layout, Layout(self.weight_shape, pattern), carry, False)
        )

    @torch.no_grad()
    def _switch(self, structure: Structure, move: Move) -> None:
        """To another pattern, with everything that is kept for each entry."""
        if self._mesh is None:
            relay_(self.values, move.carry(self.values), move)
        if not self._structure["col"].is_inference():
            increment_version(self._structure["col"])  # so that a backward pass on the old pattern raises
        self.block = move.new.pattern.block  # type: ignore[union-attr]
        self._bind(structure)
        if self._mesh is None:
            announce({self.values: move})

    def _start_with(self, pattern: Pattern) -> None:
        """For a layer that has no pattern yet. `values` get its size."""
        self.block = pattern.block
        self._bind(_structure_of(pattern))
        if self.values.shape != (pattern.nnz,):
            self.values.data = self.values.new_zeros(pattern.nnz)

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
        self._start_with(pattern)
        self._drawn_density = self.density
        return self.train(dense.training)

    def _dense_parameter(self) -> nn.Parameter:
        return parameter_from(self._applied_weight().detach(), self.values)

    def _checked_structure(self, structure: Structure) -> Structure:
        if missing := [name for name in self._STRUCTURE if name not in structure]:
            raise ValueError(f"a pattern's tensors load together; {missing} are missing")
        crow, col, geometry = (structure[name] for name in self._STRUCTURE)
        if geometry.is_meta:
            return _structure_of(self._pattern_of(structure))
        if geometry.shape != (4,) or tuple(geometry[:2].tolist()) != self.matrix_shape:
            raise ValueError(
                f"geometry must be {self.matrix_shape}, then a block's size; got {geometry.tolist()}"
            )
        if self._mesh is not None and col.numel() != self._nnz:
            raise ValueError(
                f"a sharded layer must keep its number of values, {self._nnz}; got {col.numel()}. "
                "Build the model from one seed or one checkpoint"
            )
        return _structure_of(Pattern.from_csr(crow, col, self.matrix_shape, geometry[2:].tolist()))

    def _check_saved(self, saved: Mapping[str, Tensor], structure: Structure | None) -> None:
        if (structure is None) != ("values" not in saved):
            absent = "the pattern is" if structure is None else "values are"
            raise ValueError(f"a sparse layer's values and pattern load together; {absent} missing")
        if structure is not None:
            check_floating("values", saved["values"])
            if saved["values"].shape != structure["col"].shape:
                raise ValueError(
                    f"values must have shape {tuple(structure['col'].shape)}; "
                    f"got {tuple(saved['values'].shape)}"
                )

    def _take_structure(self, structure: Structure) -> None:
        """A value stays with its weight, and a new weight is zero. So an average can follow a rewiring."""
        pattern, geometry = self._pattern_of(structure), structure["geometry"]
        if not geometry.is_meta:
            pattern.block = checked_block(geometry[2:].tolist())
        new = Layout(self.weight_shape, pattern)
        if structure is self._structure:
            self._bind(structure)
        elif self._has_structure and not geometry.is_meta:
            self._switch(structure, Move.between(self._layout, new, loaded=True))
        else:
            self._start_with(pattern)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        unpack_pattern(state, prefix, self.matrix_shape)
        super()._load_from_state_dict(state, prefix, *rest)

    def _describe_pattern(self) -> str:
        return f"density={self.density:.4g}" + (f", block={self.block}" if self.block else "")


class SparseLinear(SparseLayer, nn.Linear):
    """A `torch.nn.Linear` that stores only a share of its weights, so that memory and time follow `density`.

    It maps `(..., in_features)` to `(..., out_features)`. Each output starts with
    `max(1, round(density * in_features))` random inputs. With `block=(rows, columns)`, whole blocks are drawn
    instead, and those at the edges may be smaller. The parameter `values`, `(nnz,)`, holds the weights at the
    entries of `pattern`, in row-major order.

    >>> layer = sk.nn.SparseLinear(100, 20, density=0.1)
    >>> layer(torch.randn(8, 100)).shape, layer.values.shape
    (torch.Size([8, 20]), torch.Size([200]))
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

    @classmethod
    def from_sparse(
        cls, matrix: Any, bias: Tensor | None = None, *, dtype: torch.dtype | None = None
    ) -> "SparseLinear":
        """A copy of a `torch.sparse` or SciPy `matrix`, `(out, in)`, and any `bias`, `(out,)`.

        No dense matrix is made. The layer has the matrix's dtype, or torch's default if that holds integers
        or bools. SciPy's usual float64 runs on no fast kernel, so pass `dtype=torch.float32` with it.

        >>> sk.nn.SparseLinear.from_sparse(torch.eye(3).to_sparse()).values.shape
        torch.Size([3])
        """
        pattern, values = entries_of(matrix)
        if values.is_complex():
            raise TypeError(f"matrix must be real; got {values.dtype}")
        values = values.to(
            dtype or (values.dtype if values.is_floating_point() else torch.get_default_dtype())
        )
        check_floating("dtype", values)
        layer = cls(pattern.shape[1], pattern.shape[0], bias=False, density=0, device="meta")
        layer.values = nn.Parameter(values)
        if bias is not None:
            check_floating("bias", bias)
            if bias.shape != pattern.shape[:1]:
                raise ValueError(f"bias must have shape ({pattern.shape[0]},); got {tuple(bias.shape)}")
            layer.bias = nn.Parameter(moved("bias", bias.detach(), values.device).to(values.dtype, copy=True))
        layer._start_with(pattern)
        layer._drawn_density = layer.density
        return layer

    def to_dense(self) -> nn.Linear:
        """A copy, with zeros for the absent weights."""
        return dense_linear(self._dense_parameter(), self.bias, self.training)

    def forward(self, input: Tensor) -> Tensor:
        out = sparse_linear(input, self._parameter("values"), self.pattern, self._parameter("bias"))
        return tapped(self._tap, input, out)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {self._describe_pattern()}"


def _structure_of(pattern: Pattern) -> Structure:
    geometry = torch.tensor([*pattern.shape, *(pattern.block or UNSTRUCTURED)], device=pattern.device)
    return {"crow": pattern.crow, "col": pattern.col, "geometry": geometry}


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
