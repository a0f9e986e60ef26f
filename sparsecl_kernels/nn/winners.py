"""The two halves of a top-k autoencoder: a layer that makes `Winners`, and one that reads them."""

from typing import Any

import torch
from torch import Tensor, nn

from ..formats.winners import Winners
from ..ops.winners import topk_linear, winners_linear
from ..runtime.checks import check_integer
from .parts import checked_features, new_parameter


class _DenseWeights(nn.Module):
    """A weight and a bias, drawn as `torch.nn.Linear` draws them.

    It is no subclass of that, since tools that swap every linear layer expect tensors in and out.
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool, transposed: bool, **like: Any
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = sizes = checked_features(in_features, out_features)
        self.weight = new_parameter(sizes if transposed else sizes[::-1], **like)
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(torch.empty(sizes[1], **like)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws them uniformly within `1 / sqrt(in_features)` of zero, as `torch.nn.Linear` does."""
        bound = self.in_features**-0.5 if self.in_features else 0
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )


class TopKLinear(_DenseWeights):
    """Maps `(..., in_features)` to the `k` `Winners` among `out_features` linear units.

    `weight` is `(out_features, in_features)`. With `relu`, negative winners become 0.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        k: int,
        relu: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, False, device=device, dtype=dtype)
        self.k, self.relu = check_integer("k", k, 0, self.out_features), relu

    def forward(self, input: Tensor, *, dead: Tensor | None = None, dead_k: int | None = None) -> Any:
        """`Winners` or, given `dead`, the pair of them that `topk_linear` describes."""
        among: dict[str, Any] = {"dead": dead, "dead_k": dead_k}
        return topk_linear(input, self.weight, self.k, self.bias, relu=self.relu, **among)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, k={self.k}, relu={self.relu}"


class WinnersLinear(_DenseWeights):
    """Maps `Winners` of width `in_features` to `(..., out_features)`, reading only the winners' weights.

    `weight` is `(in_features, out_features)`. `sparse_grad` is `torch.nn.Embedding`'s `sparse`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        sparse_grad: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, True, device=device, dtype=dtype)
        self.sparse_grad = sparse_grad

    def forward(self, input: Winners) -> Tensor:
        return winners_linear(input, self.weight, self.bias, sparse_grad=self.sparse_grad)

    def extra_repr(self) -> str:
        return super().extra_repr() + ", sparse_grad=True" * self.sparse_grad
