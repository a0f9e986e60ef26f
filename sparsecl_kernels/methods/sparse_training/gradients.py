"""The gradient of all of a sparse layer's weights, the absent ones too."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ...formats.pattern import Pattern
from ...interop.taps import open_tap
from ...nn.convolution_1d import as_images, as_planar
from ...nn.sparse import SparseLayer, SparseLinear
from ...ops.convolution.geometry import Geometry, padded, padding_sides
from ...ops.convolution.reference import dense_gradients
from ...ops.products import as_matrix, dense_outer
from ...ops.regrowth import topk_gradient
from ...ops.regrowth.strips import largest_absent
from ...runtime.precision import working_dtype
from .blocks import Weights


class DenseGradient:
    """Records a layer's backward passes until it is closed, in whichever form is smaller.

    One form is the factors: the rows of the layer's inputs and of its outputs' gradients. The other is the
    matrix, which a convolution always takes, since its unfolded input is as a rule far larger.
    """

    def __init__(self, name: str, layer: SparseLayer) -> None:
        self.name, self.layer = name, layer
        self._factors: list[tuple[Tensor, Tensor]] = []
        self._matrix: Tensor | None = None
        self._trained = False
        rows, columns = layer.matrix_shape
        factored = isinstance(layer, SparseLinear) and layer.block is None
        self._most_rows = rows * columns // (rows + columns) if factored else 0
        self._hook = layer.values.register_hook(self._note_training)
        layer._tap = open_tap(self._add)

    def close(self) -> None:
        self._hook.remove()
        self.layer._tap = None

    def check_recorded(self) -> None:
        if self._trained and not self._factors and self._matrix is None:
            raise RuntimeError(
                f"RigL did not see the gradient of {self.name}, which trained without being called, as when "
                "a parent reads its weight. Leave that layer dense, or use SET"
            )

    def is_finite(self) -> bool:
        """False also where there is no gradient at all."""
        parts = [each for pair in self._factors for each in pair] if self._matrix is None else [self._matrix]
        return any(each.numel() for each in parts) and all(each.isfinite().all() for each in parts)

    def largest_absent(self, units: Weights, pattern: Pattern, k: int) -> Tensor:
        if self._matrix is None:
            return topk_gradient(*self._joined(), pattern, k)
        magnitudes = units.dense_magnitudes(self._matrix)
        return largest_absent(magnitudes.__getitem__, pattern, k)

    def sum_over(self, group: Any) -> None:
        """Ranks may have seen different numbers of samples, or none."""
        ranks, like = dist.get_world_size(group), self.layer.values
        most = torch.tensor([self._rows(), self._matrix is not None], device=like.device)
        dist.all_reduce(most, dist.ReduceOp.MAX, group)
        rows, any_matrix = most.tolist()
        if any_matrix or ranks * rows > self._most_rows:
            dist.all_reduce(self._folded(), group=group)
        elif rows:
            own = pad(torch.cat(self._joined(), 1), (0, 0, 0, rows - self._rows())).to(working_dtype(like))
            gathered = [torch.empty_like(own) for _ in range(ranks)]
            dist.all_gather(gathered, own, group)
            self._factors = [each.split(self.layer.matrix_shape[::-1], 1) for each in gathered]

    def _note_training(self, grad: Tensor) -> None:
        self._trained = True

    def _add(self, x: Tensor, grad: Tensor) -> None:
        dtype = working_dtype(self.layer.values)
        x, grad = x.to(dtype, copy=True), grad.to(dtype, copy=True)  # their memory may be reused
        if isinstance(self.layer, SparseLinear):
            self._factors.append((as_matrix(x), as_matrix(grad)))
            if self._matrix is not None or self._rows() > self._most_rows:
                self._folded()
        else:
            self._folded().add_(_of_convolution(self.layer, x, grad))

    def _rows(self) -> int:
        return sum(len(x) for x, _ in self._factors)

    def _joined(self) -> tuple[Tensor, Tensor]:
        if len(self._factors) != 1:
            like, (rows, columns) = self.layer.values, self.layer.matrix_shape
            inputs, grads = zip(
                (like.new_empty(0, columns), like.new_empty(0, rows)), *self._factors, strict=True
            )
            self._factors = [(torch.cat(inputs), torch.cat(grads))]
        return self._factors[0]

    def _folded(self) -> Tensor:
        """The matrix, once the factors have been added to it."""
        if self._matrix is None:
            like = self.layer.values
            self._matrix = like.new_zeros(self.layer.matrix_shape, dtype=working_dtype(like))
        while self._factors:
            x, grad = self._factors.pop()
            self._matrix += dense_outer(grad, x)
        return self._matrix


def _of_convolution(layer: Any, x: Tensor, grad: Tensor) -> Tensor:
    weight = x.new_empty(layer.weight_shape)
    x, grad, weight = (as_images(layer, each) for each in (x, grad, weight))
    x, grad, layer = x.reshape(-1, *x.shape[-3:]), grad.reshape(-1, *grad.shape[-3:]), as_planar(layer)
    sides = padding_sides(layer.padding, layer.kernel_size, layer.stride, layer.dilation)
    x = padded(x, *sides, "constant" if layer.padding_mode == "zeros" else layer.padding_mode)
    geometry = Geometry(layer.kernel_size, layer.stride, (0, 0), layer.dilation, layer.groups)
    return dense_gradients(grad, x, weight, geometry, (False, True, False))[1].flatten(1)
