"""Hard-concrete gates as a careful user writes them."""

import torch
from torch import Tensor


def hard_concrete(log_alpha: Tensor, weight: Tensor) -> Tensor:
    noise = torch.rand_like(log_alpha).logit(eps=1e-6)
    return weight * (torch.sigmoid((noise + log_alpha) * 1.5) * 1.2 - 0.1).clamp(0, 1)
