"""Early-Bird tickets (You et al., 2020): prune channels as soon as the choice of them settles."""

import warnings
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...formats.bit_mask import BitMask
from ...runtime.bits import count_bits
from ...runtime.checks import check_fraction, check_integer, check_module, checked_list
from ...surgery.tree import named_layers
from .channels import OUTPUT, Channels, Group, find_channels, part_of
from .narrowing import indices, narrow_
from .ranking import checked_density, largest_overall
from .tracing import NORMS, Example

_NAMED = 8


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

    Channels that a residual sum joins rank by the mean size of their scales, and go together. A model that
    `torch.fx` cannot trace needs an `example`: one batch, as a tensor of any shape, a tuple or a mapping.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    >>> sk.methods.EarlyBird(model, density=0.25).prune()[3].in_features
    2
    """

    def __init__(
        self,
        model: nn.Module,
        density: float = 0.5,
        *,
        tolerance: float = 0.1,
        window: int = 5,
        example: Example | None = None,
    ) -> None:
        check_module("model", model)
        check_fraction("tolerance", tolerance)
        self.model, self.density, self.tolerance = model, checked_density(density), tolerance
        self.recent: deque[Any] = deque(maxlen=check_integer("window", window, 2))
        self.example = example
        self._find_channels()
        left = _left_whole(model, self._channels, self._norms)
        listed = ", ".join(left[:_NAMED]) + (f" and {len(left) - _NAMED} more" if len(left) > _NAMED else "")
        if not self._norms:
            raise ValueError(
                f"model must have an affine batch norm between two layers; it has {listed or None}"
            )
        if left:
            warnings.warn(f"EarlyBird keeps every channel of {listed}", stacklevel=2)

    def scales(self) -> dict[str, Tensor]:
        """Of the batch norms whose channels can be removed, by name."""
        return {name: norm.weight for norms in self._norms.values() for name, norm in norms.items()}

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
        masks = largest_overall(self._scores(), self.density)
        keep = {group.layers[0]: mask.to_bool() for group, mask in zip(self._norms, masks, strict=True)}
        dropped = {group: (~keep[group.layers[0]]).nonzero()[:, 0] for group in self._norms}
        nothing = {group: torch.arange(0) for group in self._channels.groups}
        for name, scale in self.scales().items():
            scale[indices(self._channels.rows[name], nothing | dropped)] = 0
        self._find_channels()  # again, for the constants that those channels have become
        narrow_(self.model, self._channels, {group: keep[group.layers[0]] for group in self._norms})
        self._find_channels()
        self.recent.clear()
        return self.model

    def _find_channels(self) -> None:
        self._channels = channels = find_channels(self.model, self.example)
        self._norms: dict[Group, dict[str, Any]] = {}
        for name, layout in channels.rows.items():
            if isinstance(norm := self.model.get_submodule(name), NORMS) and norm.affine:
                for group in (group for group in layout if group.obstacle is None):
                    self._norms.setdefault(group, {})[name] = norm

    def _scores(self) -> dict[str, Tensor]:
        """For each group of channels, under a name for warnings."""
        rows, scores = self._channels.rows, {}
        for group, norms in self._norms.items():
            scales = torch.cat(
                [part_of(norm.weight.detach(), rows[name], group) for name, norm in norms.items()]
            )
            scores[f"{next(iter(norms))} after {group.layers[0]}"] = scales.abs().mean(0)
        return scores

    def _mask(self) -> Any:
        return largest_overall(self._scores(), self.density)

    def _distance(self, first: Any, second: Any) -> float:
        return mask_distance(first, second)


def _left_whole(model: nn.Module, channels: Channels, pruned: Collection[Group]) -> list[str]:
    """The batch norms and hidden layers that lose no channel on either side, each with the reason."""
    left, layers = [], named_layers(model)
    for name, module in model.named_modules():
        rows, columns = channels.rows.get(name, ()), channels.columns.get(name, ())
        reason = next((group.obstacle for group in rows if group.obstacle), None)
        if not (isinstance(module, NORMS) or (module in layers and reason != OUTPUT)):
            continue
        if not any(group in pruned for group in rows + columns):
            otherwise = "no affine batch norm scales them" if rows else "they cannot be followed through it"
            left.append(f"{name} ({reason or otherwise})")
    return left
