"""A layer whose units are gated by a context, through dendritic segments (Iyer et al., 2022)."""

from typing import Any

import torch
from torch import Tensor, nn

from ..formats.pattern import UNSTRUCTURED
from ..formats.winners import Winners, check_winners
from ..ops.dense import quick_linear
from ..ops.products import autocast, check_linear_shapes, operands
from ..ops.selection import select_winners
from ..ops.sparse import sparse_product
from ..ops.sparse_sparse import fanout_product
from ..ops.winners.whole_rows import winners_to_rows
from ..runtime.checks import check_device, check_floating, check_integer, check_real
from .parts import new_parameter
from .sparse import SparseLayer

_CONTEXT_DENSITY = 0.1  # the paper's convention for the segments' scale
_GATHERED_COST = 2  # of a multiply-add in a gathered row, against one in the sparse product


class Synapses(SparseLayer):
    """Sparse weights `(in, out)`. Each input's lie together, so a few active inputs read only their own."""

    def __init__(self, shape: tuple[int, int], density: float, input_density: float, **like: Any) -> None:
        self.input_density = input_density
        super().__init__(shape, False, density, **like)

    def reset_parameters(self) -> None:
        """Scaled to the active inputs that an output really has."""
        super().reset_parameters()
        self._draw_uniform(self.values, self._nnz / self.matrix_shape[1] * self.input_density)

    def forward(self, x: Tensor | Winners, bias: Tensor | None) -> Tensor:
        pattern, (inputs, outputs) = self.pattern, self.matrix_shape
        if isinstance(x, Winners):
            check_winners(x, inputs)
            if _GATHERED_COST * x.values.shape[-1] < self.density * inputs:
                active, values, bias = operands(x.values, self.values, bias, "the layer")
                return fanout_product(active, x.indices, values, pattern.crow, pattern.col, bias, outputs)
            x = winners_to_rows(x.values, x.indices, None, inputs)
        x, values, bias = operands(x, self.values, bias, "the layer")
        check_linear_shapes(x, bias, outputs, inputs)
        return sparse_product(x, values, bias, pattern.crow, pattern.col, outputs, *UNSTRUCTURED, True)

    def extra_repr(self) -> str:
        return self._describe_pattern()


class DendriticLinear(nn.Module):
    """A sparse linear layer whose outputs are gated by a context vector (Iyer et al., 2022).

    `layer(x, context)` maps `x`, a tensor `(..., in_features)` or `Winners` of that width, to
    `(..., out_features)`. With `k`, it returns the `k` largest outputs as `Winners`. `context` is one vector
    `(context_features,)`, or one for each row of `x`.

    Each unit has `segments` weight vectors, which are multiplied by the context. The unit's gate is the
    sigmoid of the response that is largest in magnitude. `density` is the share of the feed-forward weights
    that exist. `input_density` is the expected share of non-zero inputs, and scales the initial weights.

    >>> layer = sk.nn.DendriticLinear(100, 20, segments=4, context_features=10)
    >>> layer(torch.randn(8, 100), torch.randn(10)).shape
    torch.Size([8, 20])
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        segments: int,
        context_features: int,
        density: float = 0.5,
        input_density: float = 1.0,
        k: int | None = None,
    ) -> None:
        super().__init__()
        self.in_features = check_integer("in_features", in_features, 1)
        self.out_features = check_integer("out_features", out_features, 1)
        self.context_features = check_integer("context_features", context_features, 1)
        self.k = None if k is None else check_integer("k", k, 0, self.out_features)
        if not 0 < (input_density := check_real("input_density", input_density)) <= 1:
            raise ValueError(f"input_density must be above 0 and at most 1; got {input_density}")
        shape = self.out_features, check_integer("segments", segments, 1), self.context_features
        self.segments = new_parameter(shape, device, dtype)
        self.register_parameter("bias", new_parameter(shape[:1], device, dtype) if bias else None)
        self.synapses = Synapses(
            (self.in_features, self.out_features), density, input_density, device=device, dtype=dtype
        )
        # Set by a caller that knows the gates, `(out,)` or `(batch, out)`, for calls without a context.
        self.given_gates: Tensor | None = None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws new segments and a new bias. The submodule `synapses` resets its own weights."""
        bound = (self.context_features * _CONTEXT_DENSITY) ** -0.5
        nn.init.uniform_(self.segments, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -(self.in_features**-0.5), self.in_features**-0.5)

    def responses(self, context: Tensor) -> Tensor:
        """`(..., out_features, segments)`, for a context `(..., context_features)`."""
        check_floating("context", context)
        check_device("context", context, "the layer", self.segments)
        if context.shape[-1:] != (self.context_features,):
            raise ValueError(
                f"context must have shape (..., {self.context_features}); got {tuple(context.shape)}"
            )
        context, segments = autocast(context, self.segments.flatten(0, 1))
        if context.dtype is not segments.dtype:
            raise TypeError(f"context must be {segments.dtype}, as the layer is; got {context.dtype}")
        return quick_linear(context, segments, None).unflatten(-1, self.segments.shape[:2])

    def forward(self, x: Tensor | Winners, context: Tensor | None = None) -> Any:
        """Maps `(..., in_features)`, or `Winners` of that width, to `out_features` gated outputs a row.

        `context` is `(context_features,)`, whose gates are then worked out once, or one for each row of `x`.
        """
        if context is None and self.given_gates is None:
            raise ValueError("context must be given, unless sk.methods.Dendrites calls the model; got None")
        out = self.synapses(x, self.bias)
        gates: Any = self.given_gates if context is None else gates_from(self.responses(context))
        if context is not None:
            _check_rows(context, out)
        elif gates.dim() == 2:
            gates = gates.view(-1, *[1] * (out.dim() - 2), self.out_features)
        out = out * gates.to(out.dtype)
        return out if self.k is None else select_winners(out, self.k)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, segments={self.segments.shape[1]}, "
            f"context_features={self.context_features}, k={self.k}"
        )


def gates_from(responses: Tensor) -> Tensor:
    """The strongest of the last dimension keeps its sign, so a segment can also switch its unit off."""
    return responses.gather(-1, responses.detach().abs().argmax(-1, keepdim=True)).squeeze(-1).sigmoid()


def _check_rows(context: Tensor, out: Tensor) -> None:
    sizes = zip(reversed(context.shape[:-1]), reversed(out.shape[:-1]), strict=False)
    if context.dim() > out.dim() or any(ours != 1 and ours != theirs for ours, theirs in sizes):
        raise ValueError(
            f"context must be one vector, or broadcast to x's leading dimensions, {tuple(out.shape[:-1])}; "
            f"got shape {tuple(context.shape)}"
        )
