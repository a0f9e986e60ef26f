"""A plain chain of layers, from which networks of some of its units are cut and into which they go back."""

import copy
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ...surgery.kinds import is_dense
from ..pruning.narrowing import in_order, links

Units = Sequence[Tensor]  # for each hidden layer, a bool a unit
_ALL = slice(None)
_BY_UNIT = "weight", "bias", "running_mean", "running_var"


class Stages:
    """A stage is a linear or convolutional layer, and the modules up to the next one."""

    def __init__(self, network: nn.Module) -> None:
        chain = in_order(network)
        starts = [place for place, each in enumerate(chain) if is_dense(each)]
        joined = {link.source for link in links(network)}
        ends = [*chain[: starts[0]], *chain[starts[-1] + 1 :]] if starts else []
        if (
            len(starts) < 2
            or any(chain[place] not in joined for place in starts[:-1])
            or any(each.state_dict() for each in ends)
        ):
            raise ValueError(
                "model must be a torch.nn.Sequential of at least two dense Linear or Conv2d layers, with "
                "only activations, batch norms, pooling, dropout and Flatten between them"
            )
        self.before = chain[: starts[0]]
        self.stages: list[list[Any]] = [chain[start:end] for start, end in pairwise([*starts, len(chain)])]
        self.layers = [stage[0] for stage in self.stages]
        self.widths = [len(layer.weight) for layer in self.layers[:-1]]

    def weight(self, depth: int) -> Tensor:
        """A layer's, as `(units, source units, positions)`. The network's inputs count as one source."""
        weight = self.layers[depth].weight.detach()
        return weight.reshape(len(weight), self.widths[depth - 1] if depth else 1, -1)

    def cut(self, depth: int, rows: Tensor | slice, columns: Tensor | slice) -> nn.Sequential:
        """A copy of a stage with only some units, which read only some of those below."""
        layer, ready = self.layers[depth], {}
        for tensor in _by_unit(self.stages[depth]):
            part = tensor.detach()[rows].clone()
            if tensor is layer.weight:
                part = self.weight(depth)[rows][:, columns].reshape(len(part), -1, *part.shape[2:]).clone()
            ready[id(tensor)] = (
                nn.Parameter(part, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else part
            )
        block = nn.Sequential(*copy.deepcopy(self.stages[depth], ready))
        units, sources = ready[id(layer.weight)].shape[:2]
        sides = "channels" if isinstance(layer, nn.Conv2d) else "features"
        vars(block[0]).update({f"out_{sides}": units, f"in_{sides}": sources})
        for module in block:
            if hasattr(module, "num_features"):
                vars(module).update(num_features=units)
        return block

    @torch.no_grad()
    def paste(
        self, depth: int, block: Any, rows: Tensor | slice, columns: Tensor | slice, clear: bool
    ) -> None:
        """The reverse of `cut`. With `clear`, those units' other incoming weights become zero."""
        for whole, part in zip(_by_unit(self.stages[depth]), _by_unit(list(block)), strict=True):
            if whole is self.layers[depth].weight:
                wide = self.weight(depth)[rows].clone()
                wide = wide.zero_() if clear else wide
                wide[:, columns] = part.reshape(len(wide), -1, wide.shape[2])
                part = wide.view(-1, *whole.shape[1:])
            whole[rows] = part

    def subnetwork(self, units: Units) -> nn.Sequential:
        """A frozen copy that has only these units."""
        kept: list[Any] = [_ALL, *units, _ALL]
        blocks = (self.cut(depth, rows, columns) for depth, (columns, rows) in enumerate(pairwise(kept)))
        modules = [*copy.deepcopy(self.before), *(module for block in blocks for module in block)]
        return nn.Sequential(*modules).requires_grad_(False).eval()


def _by_unit(stage: list[nn.Module]) -> Iterator[Tensor]:
    found = (getattr(module, name, None) for module in stage for name in _BY_UNIT)
    return (tensor for tensor in found if tensor is not None)


class Draft(nn.Module):
    """A network to train: its `own` units are parameters, and read frozen copies of the `old` ones too.

    No optimiser can move an old weight, since it is handed none, and no gradient is computed for one.
    """

    def __init__(self, stages: Stages, old: Units, own: Units) -> None:
        super().__init__()
        self._old: list[Any] = [_ALL, *(each.nonzero()[:, 0] for each in old)]
        self._own: list[Any] = [*(each.nonzero()[:, 0] for each in own), _ALL]
        self._read: list[Any] = [_ALL, *map(torch.cat, zip(self._old[1:], self._own[:-1], strict=True))]
        self._images = [isinstance(layer, nn.Conv2d) for layer in stages.layers]
        self.before = nn.Sequential(*copy.deepcopy(stages.before))
        self.frozen, self.free = nn.ModuleDict(), nn.ModuleDict()
        for depth, (units, sources) in enumerate(zip(self._own, self._read, strict=True)):
            if units is _ALL or len(units):
                self.free[str(depth)] = stages.cut(depth, units, sources)
        for depth, (sources, units) in enumerate(pairwise(self._old)):
            if len(units):
                self.frozen[str(depth)] = stages.cut(depth, units, sources).requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "Draft":
        super().train(mode)
        self.frozen.eval()
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self.activities(x)[-1]

    def activities(self, x: Tensor) -> list[Tensor]:
        """Each stage's output: the old units, then its own."""
        old = x = self.before(x)
        found = []
        for depth, images in enumerate(self._images):
            parts = [self.free[str(depth)](x)] if str(depth) in self.free else []
            if str(depth) in self.frozen:
                parts.insert(0, old := self.frozen[str(depth)](old))
            found.append(x := torch.cat(parts, 1 if images else -1) if len(parts) > 1 else parts[0])
        return found

    def activity_sums(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        """For each hidden layer, each unit's absolute output, summed over the batch; 0 for absent units."""
        sums = []
        for each, units, width, images in zip(
            self.activities(x), self._read[1:], widths, self._images, strict=False
        ):
            each = each.abs() if images else each.abs().movedim(-1, 1)
            sizes = each.sum(0, dtype=torch.float32).reshape(len(units), -1).mean(1)
            sums.append(sizes.new_zeros(width).index_copy_(0, units.to(sizes.device), sizes))
        return sums

    def weights(self) -> dict[int, Tensor]:
        """The trained ones, by depth."""
        return {int(depth): next(block.parameters()) for depth, block in self.free.items()}

    def paste_into(self, stages: Stages, shared_output: bool) -> None:
        """Other units stay as they are, and so do a shared output layer's weights from them."""
        for name, block in self.free.items():
            units = self._own[depth := int(name)]
            stages.paste(depth, block, units, self._read[depth], not (units is _ALL and shared_output))
