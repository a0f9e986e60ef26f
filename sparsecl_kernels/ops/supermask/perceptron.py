"""The fused training step for a ReLU perceptron of supermask layers. It changes state, so it is no `Op`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.extension import kernels

_LINE = 16  # floats in a cache line


class Perceptron:
    """float32 CPU copies of some layers' `(out, in)` tensors, laid out for the kernel."""

    def __init__(
        self,
        scores: Sequence[Tensor],
        squares: Sequence[Tensor],
        weights: Sequence[Tensor],
        thresholds: Sequence[float],
    ) -> None:
        self.widths = [weights[0].shape[1], *(len(weight) for weight in weights)]
        self._thresholds = list(thresholds)
        self._states, self._masked = [], []
        for *matrices, threshold in zip(scores, squares, weights, thresholds, strict=True):
            outputs, inputs = matrices[0].shape
            stride = (
                -(-outputs // _LINE) | 1
            ) * _LINE  # an odd number of lines spreads over the cache's sets
            state = matrices[0].new_zeros(inputs, 3, stride)
            for part, matrix in enumerate(matrices):
                state[:, part, :outputs] = matrix.detach().t()
            self._states.append(state)
            self._masked.append(state[:, 2].masked_fill(state[:, 0] < threshold, 0).contiguous())

    def step(
        self, x: Tensor, labels: Tensor, rate: float, smoothing: float, eps: float, limit: float
    ) -> float:
        """The mean cross-entropy, and one RMSprop step on it unless it is above `limit`."""
        if x.dtype is not torch.float32 or labels.dtype is not torch.int64:
            raise TypeError(f"a batch must be float32 with int64 labels; got {x.dtype} and {labels.dtype}")
        if x.shape != (*labels.shape[:1], self.widths[0]) or labels.dim() != 1 or not len(labels):
            raise ValueError(
                f"a batch must have shape (n, {self.widths[0]}), with labels (n,) and n at least 1; "
                f"got {tuple(x.shape)} and {tuple(labels.shape)}"
            )
        network = self.widths, self._thresholds, self._states, self._masked
        return kernels().train_scores(
            x.contiguous(), labels.contiguous(), *network, rate, smoothing, eps, limit
        )

    @torch.no_grad()
    def copy_to(self, scores: Sequence[Tensor], squares: Sequence[Tensor]) -> None:
        for state, *matrices in zip(self._states, scores, squares, strict=True):
            for part, matrix in enumerate(matrices):
                matrix.copy_(state[:, part, : len(matrix)].t())
