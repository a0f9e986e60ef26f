"""A network from which networks of some of its units are cut, and into which they go back."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...surgery.calling import copied, quick_forward
from ..outputs import Logits
from ..pruning.channels import OUTPUT, Channels, Layout, find_channels
from ..pruning.narrowing import Kept, by_channel, by_source, indices, narrowed
from ..pruning.tracing import NORMS

Units = Sequence[Tensor]  # for each group of hidden units, a bool a unit


def in_sequence(model: nn.Module, *heads: nn.Module) -> nn.Sequential:
    """The model and its head, with nested sequences laid flat."""
    steps = _in_order(model)
    return nn.Sequential(*[Logits(model)] if steps == [model] and [*model.children()] else steps, *heads)


def _in_order(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        return [step for child in module for step in _in_order(child)]
    return [module]


class Wiring:
    """The groups of hidden units of a network, each numbered by its place in `groups`, and their layers."""

    def __init__(self, network: nn.Module, example: Any) -> None:
        found = find_channels(network, example)
        self.groups = found.removable
        self.channels = Channels(found.groups, found.rows, found.columns)
        made = {name for group in found.groups for name in group.layers}
        self.layers = [name for name in found.rows if name in made]
        self.hidden = [name for name in self.layers if found.rows[name][0] in self.groups]
        self._check(network)
        (self.output,) = (name for name in self.layers if name not in self.hidden)

    def _check(self, network: nn.Module) -> None:
        """Whatever else a task could change would change for the earlier tasks too."""
        for name, module in network.named_modules():
            trains = isinstance(module, NORMS) or any(each.requires_grad for each in module.parameters(False))
            reasons = {group.obstacle for group in self.channels.rows.get(name, ())}
            if name in self.layers:
                reasons = {reason for reason in reasons if reason != OUTPUT or name != self.layers[-1]} or {
                    None
                }
            if (trains or name in self.layers) and reasons != {None}:
                reason = next(filter(None, reasons), "they cannot be followed through it")
                raise ValueError(f"CLNP cannot share out the units of {module} among tasks: {reason}")
        if not self.groups or self.layers[-1] in self.hidden or self.layers[-1] not in self.channels.columns:
            raise ValueError("model and head must have at least two dense Linear or Conv2d layers in a row")

    def places(self, layout: Layout) -> list[int]:
        return [self.groups.index(group) for group in layout]

    def read_by(self, layer: str) -> list[int]:
        return self.places(self.channels.columns.get(layer, ()))

    def sources(self, place: int) -> set[int]:
        """The groups from which this one is computed."""
        return {source for layer in self.groups[place].layers for source in self.read_by(layer)}

    def kept(self, units: Units) -> Kept:
        return {group: each.nonzero()[:, 0] for group, each in zip(self.groups, units, strict=True)}

    def subnetwork(self, network: nn.Sequential, units: Units) -> nn.Sequential:
        """A frozen copy that has only these units."""
        kept, modules = self.kept(units), {name: network.get_submodule(name) for name in self.channels.rows}
        narrow = {each: narrowed(each, name, self.channels, kept, kept) for name, each in modules.items()}
        return copied(network, narrow).requires_grad_(False).eval()


class Draft(nn.Module):
    """A network to train: its `own` units are parameters, and read frozen copies of the `old` ones too.

    No optimiser can move an old weight, since it is handed none, and no gradient is computed for one.
    In each activation, a group's old units come before its own.
    """

    def __init__(self, network: nn.Sequential, wiring: Wiring, old: Units, own: Units) -> None:
        super().__init__()
        self.wiring, self.old, self.own = wiring, wiring.kept(old), wiring.kept(own)
        self.read = {group: torch.cat([self.old[group], self.own[group]]) for group in wiring.groups}
        self.parts = {name: self._split(network.get_submodule(name), name) for name in wiring.channels.rows}
        self.network = copied(
            network, {network.get_submodule(name): each for name, each in self.parts.items()}
        )

    def _split(self, module: nn.Module, name: str) -> "_Split":
        channels, old, own = self.wiring.channels, self.old, self.own
        free, frozen, rows = None, None, channels.rows[name]
        if len(indices(rows, own)):
            free = narrowed(module, name, channels, own, self.read)
        if name != self.wiring.output and len(indices(rows, old)):
            frozen = narrowed(module, name, channels, old, old).requires_grad_(False).eval()
        is_layer = name in self.wiring.layers
        inputs = channels.columns.get(name, ()) if is_layer else rows
        positions = by_source(module, inputs).shape[2] if inputs and type(module) is nn.Linear else 1
        sizes = [len(side[group]) * positions for group in inputs for side in (old, own)]
        axis = (
            -1 - len(getattr(module, "kernel_size", ())) if is_layer or hasattr(module, "kernel_size") else 1
        )
        return _Split(frozen, free, sizes, axis, is_layer)

    def forward(self, x: Any) -> Tensor:
        for part in self.parts.values():
            vars(part)["detaches"] = not getattr(x, "requires_grad", False)
        return self.network(x)

    def activity_sums(self, x: Any) -> dict[str, Tensor]:
        """For each layer that reads hidden units, each one's absolute value, summed over the batch."""
        sums: dict[str, Tensor] = {}

        def add(part: Any, args: tuple[Tensor]) -> None:
            name, inputs = names[part], args[0].abs().movedim(part.axis, 0)
            units = indices(layout := self.wiring.channels.columns[name], self.read).to(inputs.device)
            sizes = inputs.reshape(len(units), -1).mean(1, dtype=torch.float32) * len(args[0])
            sums.setdefault(name, sizes.new_zeros(sum(each.width for each in layout))).index_add_(
                0, units, sizes
            )

        names: dict[nn.Module, str] = {self.parts[name]: name for name in self.wiring.channels.columns}
        with ExitStack() as hooks:
            for part in names:
                hooks.enter_context(part.register_forward_pre_hook(add))
            self(x)
        return sums

    def weights(self) -> dict[int, Tensor]:
        """The trained ones, by their layers' places in `wiring.layers`."""
        layers = enumerate(self.parts[name].free for name in self.wiring.layers)
        return {place: layer.weight for place, layer in layers if layer is not None}

    @torch.no_grad()
    def paste_into(self, network: nn.Module, shared_output: bool) -> None:
        """Own units lose their weights from absent ones. A shared output layer keeps those."""
        channels = self.wiring.channels
        for name, part in self.parts.items():
            module, is_output = network.get_submodule(name), name == self.wiring.output
            rows = slice(None) if is_output else indices(channels.rows[name], self.own)
            for key, trained in by_channel(part.free) if part.free is not None else ():
                if key == "weight" and (layout := channels.columns.get(name)):
                    wide = by_source(module, layout)[rows].clone()
                    wide = wide if shared_output and is_output else wide.zero_()
                    wide[:, indices(layout, self.read)] = trained.reshape(len(wide), -1, wide.shape[2])
                    trained = wide.reshape(len(wide), -1, *trained.shape[2:])
                getattr(module, key)[rows] = trained

    def renamed(self, keys: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Format 1 held a chain as `free.DEPTH.PLACE.TENSOR`, with places counted from each layer."""
        for key in keys:
            if key.startswith(("free.", "frozen.")):
                side, depth, place, tensor = key.split(".")
                yield key, f"network.{int(self.wiring.layers[int(depth)]) + int(place)}.{side}.{tensor}"


class _Split(nn.Module):
    """One module's old units and its own. `sizes` cuts its input into old and own units, group by group."""

    detaches = True  # unless the network's input wants a gradient, none goes through the old units

    def __init__(self, frozen: Any, free: Any, sizes: list[int], axis: int, is_layer: bool) -> None:
        super().__init__()
        self.frozen, self.free = frozen, free
        self.sizes, self.axis, self.is_layer = sizes, axis, is_layer

    def train(self, mode: bool = True) -> "_Split":
        super().train(mode)
        if self.frozen is not None:
            self.frozen.eval()
        return self

    def forward(self, x: Tensor) -> Tensor:
        if self.frozen is None:
            return call_quickly(self.free, x)
        old = call_quickly(self.frozen, self._side(x.detach() if self.detaches else x, 0))
        if self.free is None:
            return old
        if self.is_layer:
            return torch.cat([old, call_quickly(self.free, x)], self.axis)
        sides = (
            old.split(self.sizes[::2], self.axis),
            self.free(self._side(x, 1)).split(self.sizes[1::2], self.axis),
        )
        return torch.cat([each for pair in zip(*sides, strict=True) for each in pair], self.axis)

    def _side(self, x: Tensor, side: int) -> Tensor:
        parts = x.split(self.sizes, self.axis)[side::2] if self.sizes else (x,)
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.axis)


def call_quickly(module: Any, x: Any) -> Tensor:
    return module(x) if module._forward_hooks or module._forward_pre_hooks else quick_forward(module, x)
