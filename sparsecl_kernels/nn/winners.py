"""The two halves of a sparse autoencoder: layers that make winners, and one that reads them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..formats.ragged_winners import RaggedWinners, entry_rows
from ..formats.winners import Winners, check_winners
from ..interop.checkpointing import Replay
from ..ops.winners import batch_topk_linear, threshold_linear, topk_linear, winners_linear
from ..ops.winners.products import ragged_dots
from ..runtime.checks import check_device, check_fraction, check_integer, checked_positive
from ..runtime.precision import sparing, widened
from ..runtime.torch_compat import are_transforms_active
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

    def reset_parameters(self) -> None:
        """Draws the weight and bias uniformly within `1 / sqrt(in_features)` of zero, as torch does."""
        bound = self.in_features**-0.5 if self.in_features else 0
        for parameter in self.weight, self.bias:
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )


class TopKLinear(_DenseWeights):
    """The encoder of a TopK autoencoder: a linear layer that returns each row's `k` largest outputs.

    It maps `(..., in_features)` to `Winners` of width `out_features`. `weight` is
    `(out_features, in_features)`. With `relu`, negative winners become 0. With `magnitude`, units are ranked
    by absolute value and keep their signs.

    Given a bool mask `dead`, `(out_features,)`, a call also returns the `dead_k` (by default `k`) largest of
    those units, as a second `Winners`.

    >>> encoder = sk.nn.TopKLinear(16, 100, k=3)
    >>> encoder(torch.randn(8, 16)).values.shape
    torch.Size([8, 3])
    """

    magnitude = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        k: int,
        relu: bool = False,
        magnitude: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, False, device=device, dtype=dtype)
        self.k, self.relu = check_integer("k", k, 0, self.out_features), relu
        self.magnitude = magnitude
        self.reset_parameters()

    def forward(self, input: Tensor, *, dead: Tensor | None = None, dead_k: int | None = None) -> Any:
        """`Winners` or, given `dead`, the pair of them that `topk_linear` describes."""
        options: dict[str, Any] = {"dead": dead, "dead_k": dead_k, "magnitude": self.magnitude}
        return topk_linear(input, self.weight, self.k, self.bias, relu=self.relu, **options)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, k={self.k}, relu={self.relu}" + ", magnitude=True" * self.magnitude


class BatchTopKLinear(_DenseWeights):
    """The encoder of a BatchTopK autoencoder (Bussmann et al., 2024), which keeps `k` units a row on average.

    It maps `(..., in_features)` to `RaggedWinners` of width `out_features`. `weight` is
    `(out_features, in_features)`. A call takes `dead` and `dead_k`, as that of `TopKLinear` does.

    In training it keeps the `k * rows` largest positive pre-activations of the whole batch. In evaluation it
    keeps those above the scalar buffer `threshold`, so that a row does not depend on its batch. The threshold
    is a moving average of each training batch's smallest winner, in which the latest batch has the weight
    `momentum`.

    >>> encoder = sk.nn.BatchTopKLinear(16, 100, k=3)
    >>> encoder(torch.randn(8, 16)).values.shape
    torch.Size([24])
    """

    threshold: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        k: int,
        momentum: float = 0.1,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, False, device=device, dtype=dtype)
        check_fraction("momentum", momentum)
        self.k, self.momentum = check_integer("k", k, 0, self.out_features), float(momentum)
        self.register_buffer("threshold", torch.empty((), device=device, dtype=torch.float32))
        self._replay = Replay()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weights as `torch.nn.Linear` does, and forgets the threshold."""
        super().reset_parameters()
        self.threshold.zero_()

    def forward(self, input: Tensor, *, dead: Tensor | None = None, dead_k: int | None = None) -> Any:
        """`RaggedWinners` or, given `dead`, a pair: those, and each row's `Winners` among the dead units.

        `dead` is bool `(out_features,)`. `dead_k` (by default `k`) of them win, and negative ones become 0.
        """
        revived = None
        if dead is not None or dead_k is not None:
            among: dict[str, Any] = {"dead": dead, "dead_k": self.k if dead_k is None else dead_k}
            revived = topk_linear(input, self.weight, 0, self.bias, relu=True, **among)[1]
        if self.training:
            winners = batch_topk_linear(input, self.weight, self.k, self.bias)
            self._update_threshold(winners.values.detach())
        else:
            winners = threshold_linear(input, self.weight, self.threshold, self.bias)
        return winners if revived is None else (winners, revived)

    def _update_threshold(self, values: Tensor) -> None:
        threshold = self.threshold
        if not torch.compiler.is_compiling():
            # A transformed function must be pure, and a checkpoint's recomputation is no new batch.
            if are_transforms_active() or self._replay.recall() is not None:
                return
            self._replay.record(threshold)
        none = threshold.new_full((1,), torch.inf)
        smallest = torch.cat([values.float().nan_to_num(torch.inf, torch.inf), none]).amin()
        moved = threshold.lerp(smallest, self.momentum).where(threshold > 0, smallest)
        threshold.copy_(moved.where(smallest.isfinite(), threshold))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Moves the threshold and never casts it: a running mean stalls in half precision."""
        return super()._apply(sparing(fn, lambda each: each is self.threshold), recurse)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, k={self.k}, momentum={self.momentum}"


class JumpReLULinear(_DenseWeights):
    """Maps `(..., in_features)` to the `RaggedWinners` whose pre-activations pass their unit's threshold.

    `weight` is `(out_features, in_features)`. The parameter `threshold`, `(out_features,)`, starts at the
    argument of that name, and counts as 0 where it is negative. It learns by the straight-through estimator
    of Rajamanoharan et al. (2024), from the pre-activations within `bandwidth / 2` of it. While it needs a
    gradient, those that fall just short are listed among the winners with the value 0.

    >>> encoder = sk.nn.JumpReLULinear(16, 100, threshold=1.0, bandwidth=0.1)
    >>> sparsity_loss = encoder.l0(encoder(torch.randn(8, 16))).mean()
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        threshold: float = 0.001,
        bandwidth: float = 0.001,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, False, device=device, dtype=dtype)
        self.initial_threshold = checked_positive("threshold", threshold, or_zero=True)
        self.bandwidth = checked_positive("bandwidth", bandwidth)
        self.threshold = new_parameter((self.out_features,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weights as `torch.nn.Linear` does, and restores the first threshold."""
        super().reset_parameters()
        nn.init.constant_(self.threshold, self.initial_threshold)

    def forward(self, input: Tensor) -> RaggedWinners:
        floor = widened(self.threshold.detach())
        if not (self.threshold.requires_grad and torch.is_grad_enabled()):
            return threshold_linear(input, self.weight, floor.clamp(min=0), self.bias)
        near = threshold_linear(input, self.weight, (floor - self.bandwidth / 2).clamp(min=0), self.bias)
        threshold, slope = self._steps(near)
        values = near.values.masked_fill(near.values <= threshold, 0) + (threshold * slope).to(
            near.values.dtype
        )
        return RaggedWinners(values, near.indices, near.lengths, near.width)

    def l0(self, winners: RaggedWinners) -> Tensor:
        """`(...)`: how many units fire in each row of `winners`. Only `threshold` learns from it."""
        check_winners(winners, self.out_features, (RaggedWinners,))
        check_device("winners", winners.values, "the layer", self.threshold)
        steps = (winners.values != 0) + self._steps(winners)[1]
        rows, counts = entry_rows(winners.lengths, steps.shape[0]), steps.new_zeros(winners.lengths.numel())
        return counts.index_add(0, rows, steps).view(winners.lengths.shape)

    def _steps(self, winners: RaggedWinners) -> tuple[Tensor, Tensor]:
        """Each entry's threshold, and a zero with the estimated gradient of its step from 0 to 1."""
        column = widened(self.threshold)[:, None]
        # Unlike indexing, this sums a unit's gradient in one order on every device.
        own = ragged_dots(
            column.new_ones(*winners.lengths.shape, 1), winners.indices, column, winners.lengths
        )
        threshold = own.detach().clamp(min=0)
        inside = winners.values < threshold + self.bandwidth / 2
        return threshold, ((own.detach() - own) / self.bandwidth).where(inside, 0)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bandwidth={self.bandwidth}"


class WinnersLinear(_DenseWeights):
    """A linear layer for sparse activations, such as the decoder of a sparse autoencoder.

    It maps `Winners` or `RaggedWinners` of width `in_features` to `(..., out_features)`. `weight` is
    `(in_features, out_features)`, like an embedding table, and only the winners' rows are read. With
    `sparse_grad`, its gradient is a sparse tensor of those rows, as in `torch.nn.Embedding(sparse=True)`.

    >>> winners = sk.functional.select_winners(torch.randn(8, 100), 3)
    >>> sk.nn.WinnersLinear(100, 16)(winners).shape
    torch.Size([8, 16])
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
        self.reset_parameters()

    def forward(self, input: Winners | RaggedWinners) -> Tensor:
        return winners_linear(input, self.weight, self.bias, sparse_grad=self.sparse_grad)

    def extra_repr(self) -> str:
        return super().extra_repr() + ", sparse_grad=True" * self.sparse_grad
