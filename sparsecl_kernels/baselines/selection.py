"""Top-k selection as a careful user writes it."""

import numpy as np
import torch
from torch import Tensor, nn


def k_winners(x: Tensor, k: int, dim: int = -1, boost: Tensor | None = None) -> Tensor:
    if boost is None:
        values, indices = x.topk(k, dim, sorted=False)
    else:
        indices = (x.detach() * boost).topk(k, dim, sorted=False).indices
        values = x.gather(dim, indices)
    return torch.zeros_like(x).scatter_(dim, indices, values)


def topk_mask(scores: Tensor, k: int) -> Tensor:
    """Keeps more than `k` when the k-th largest score has equals."""
    return scores >= scores.flatten().kthvalue(scores.numel() - k + 1).values


def partitioned_k_winners(x: Tensor, k: int) -> Tensor:
    """Along the last dimension, by NumPy's vectorised partition. It keeps every tie with the k-th."""
    place = x.shape[-1] - k
    return x * (x >= torch.from_numpy(np.partition(x.numpy(), place)[..., place, None]))


def partitioned_topk_mask(scores: Tensor, k: int) -> Tensor:
    place = scores.numel() - k
    return scores >= float(np.partition(scores.numpy().ravel(), place)[place])


class KWinners(nn.Module):
    """Boosted k-winners in training, for `(batch, units)` or `(batch, units, height, width)`."""

    duty_cycle: Tensor

    def __init__(
        self,
        units: int,
        percent_on: float,
        local: bool = False,
        boost_strength: float = 1.0,
        period: int = 1000,
    ) -> None:
        super().__init__()
        self.percent_on = percent_on
        self.local = local
        self.boost_strength = boost_strength
        self.period = period
        self.rows_seen = 0
        self.register_buffer("duty_cycle", torch.zeros(units))

    def forward(self, x: Tensor) -> Tensor:
        boost = torch.exp(-self.boost_strength * self.duty_cycle).view(-1, *[1] * (x.dim() - 2))
        ranks, values = x.detach() * boost, x
        if not self.local:
            ranks, values = ranks.flatten(1), x.flatten(1)
        indices = ranks.topk(round(ranks.shape[1] * self.percent_on), 1, sorted=False).indices
        out = (values * torch.zeros_like(values).scatter_(1, indices, 1)).view_as(x)
        if self.training:
            self.rows_seen += len(x)
            share = out.detach().gt(0).float().mean([0, *range(2, x.dim())])
            self.duty_cycle.lerp_(share, min(1, len(x) / min(self.period, self.rows_seen)))
        return out
