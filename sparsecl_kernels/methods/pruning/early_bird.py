"""Early-Bird tickets (You et al., 2020): prune channels as soon as the choice of them settles."""

import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...formats.bit_mask import BitMask
from ...runtime.bits import count_bits
from ...runtime.checks import check_fraction, check_integer, check_module, checked_list
from .narrowing import NORMS, links
from .ranking import checked_density, largest_overall


def mask_distance(first: Sequence[BitMask], second: Sequence[BitMask]) -> float:
    """The share of all elements at which two lists of masks differ."""
    masks = checked_list("first", first) + checked_list("second", second)
    if not (masks and all(isinstance(mask, BitMask) and mask.device == masks[0].device for mask in masks)):
        raise ValueError(
            f"first and second must be lists of BitMasks on one device; got {first} and {second}"
        )
    shapes = [mask.shape for mask in first]
    if shapes != [mask.shape for mask in second]:
        raise ValueError(f"the masks must have the same shapes; got {first} and {second}")
    changed = torch.cat([one.words ^ other.words for one, other in zip(first, second, strict=True)])
    return int(count_bits(changed).sum()) / sum(shape.numel() for shape in shapes)


class EarlyBird:
    """Ranks channels by the scales of their batch norms, and tells when the best `density` of them settle.

    Add a multiple of `penalty()` to the loss, and call `settled()` after each epoch. Once that is true, call
    `prune()`, make a new optimiser and train on.
    """

    def __init__(
        self, model: nn.Module, density: float = 0.5, *, tolerance: float = 0.1, window: int = 5
    ) -> None:
        check_module("model", model)
        check_fraction("tolerance", tolerance)
        self.model, self.density, self.tolerance = model, checked_density(density), tolerance
        self.recent: deque[Any] = deque(maxlen=check_integer("window", window, 2))
        names = {module: name for name, module in model.named_modules()}
        self.links = {
            names[link.norms[-1]]: link for link in links(model) if link.norms and link.norms[-1].affine
        }
        if not self.links:
            raise ValueError("model must hold an nn.Sequential with an affine batch norm between two layers")
        left = [
            name for module, name in names.items() if isinstance(module, NORMS) and name not in self.links
        ]
        if left:
            warnings.warn(
                f"EarlyBird keeps every channel of {len(left)} batch norms, which lie between no two layers "
                f"of an nn.Sequential: {', '.join(left)}",
                stacklevel=2,
            )

    def scales(self) -> dict[str, Tensor]:
        """Of the batch norms whose channels can be removed, by name."""
        return {name: link.norms[-1].weight for name, link in self.links.items()}

    def penalty(self) -> Tensor:
        """The L1 norm of the scales, a scalar."""
        return torch.cat(list(self.scales().values())).abs().sum()

    def settled(self) -> bool:
        """Records today's mask. True if the window is full, and the rest of it is within the tolerance."""
        self.recent.append(newest := self._mask())
        full = len(self.recent) == self.recent.maxlen
        return full and all(self._distance(newest, older) < self.tolerance for older in self.recent)

    @torch.no_grad()
    def prune(self) -> nn.Module:
        """Removes the channels from their norms and from the layers on both sides, and returns the model."""
        for link, mask in zip(self.links.values(), largest_overall(self.scales(), self.density), strict=True):
            link.norms[-1].weight.mul_(keep := mask.to_bool())
            link.narrow_(keep)
        self.recent.clear()
        return self.model

    def _mask(self) -> Any:
        return largest_overall(self.scales(), self.density)

    def _distance(self, first: Any, second: Any) -> float:
        return mask_distance(first, second)
