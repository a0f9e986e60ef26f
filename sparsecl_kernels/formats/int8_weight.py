"""A weight in int8, with a scale for each output."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.checks import check_floating
from .pattern import Pattern, entry_rows


class Int8Weight(NamedTuple):
    """The `(out, in)` matrix `scales[:, None] * integers * input_scales`.

    With a `pattern`, `values` holds the integers at its entries, `(nnz,)`. Without one it holds them all,
    `(out, in)`. A product multiplies its input by `input_scales` before it quantises that input, so that a
    few large channels need not set the step for the rest.
    """

    values: Tensor
    scales: Tensor
    pattern: Pattern | None = None
    input_scales: Tensor | None = None

    @classmethod
    def from_float(
        cls, values: Tensor, pattern: Pattern | None = None, input_scales: Tensor | None = None
    ) -> "Int8Weight":
        """The nearest one to a float weight, whose `values` are laid out as the result's are.

        A row that holds NaN or an infinity gets a scale that is not finite, and so do its outputs.
        """
        check_floating("values", values)
        expected = "(out, in)" if pattern is None else f"({pattern.nnz},)"
        if values.dim() != 2 if pattern is None else values.shape != pattern.col.shape:
            raise ValueError(f"values must have shape {expected}; got {tuple(values.shape)}")
        values = values.detach().float()
        if input_scales is not None:
            input_scales = input_scales.detach().float()
            values = values / (input_scales if pattern is None else input_scales[pattern.col.long()])
        if pattern is None:
            scales = torch.nn.functional.pad(values.abs(), (0, 1)).amax(1) / 127
            steps = scales[:, None]
        else:
            rows = entry_rows(pattern.crow, pattern.nnz)
            scales = values.new_zeros(pattern.shape[0]).scatter_reduce_(0, rows, values.abs(), "amax") / 127
            steps = scales[rows]
        integers = (values / steps).nan_to_num_(0).round_().clamp_(-127, 127).to(torch.int8)
        return cls(integers, scales, pattern, input_scales)

    @property
    def shape(self) -> torch.Size:
        """`(out, in)`."""
        return self.values.shape if self.pattern is None else self.pattern.shape

    def to_dense(self) -> Tensor:
        """The float32 `(out, in)` matrix that it stands for."""
        integers = self.values
        if self.pattern is not None:
            integers = integers.new_zeros(self.shape.numel()).index_put_(
                (self.pattern.positions(),), integers
            )
        dense = integers.view(self.shape) * self.scales.float()[:, None]
        return dense if self.input_scales is None else dense * self.input_scales
