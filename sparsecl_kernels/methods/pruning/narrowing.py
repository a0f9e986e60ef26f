"""Removing coupled channels from every module that makes, normalises or reads them."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...nn.parts import mode_of
from ...surgery.calling import copied
from .channels import OUTPUT, Channels, Group, Layout, find_channels, part_of
from .tracing import NORMS, Example

Kept = Mapping[Group, Tensor]  # the numbers of some channels; a group that is absent keeps all

_BY_CHANNEL = "weight", "bias", "running_mean", "running_var"


def indices(layout: Layout, kept: Kept) -> Tensor:
    """Of the kept channels, along an axis with this layout."""
    found, start = [], 0
    for group in layout:
        found.append(start + (kept[group].cpu() if group in kept else torch.arange(group.width)))
        start += group.width
    return torch.cat(found)


def by_source(layer: Any, layout: Layout) -> Tensor:
    """A layer's weight as `(out, channels that it reads, positions)`."""
    return layer.weight.detach().reshape(len(layer.weight), sum(group.width for group in layout), -1)


def by_channel(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    found = ((name, getattr(module, name, None)) for name in _BY_CHANNEL)
    return ((name, tensor) for name, tensor in found if tensor is not None)


def narrowed(module: nn.Module, name: str, channels: Channels, rows: Kept, columns: Kept) -> nn.Module:
    """A copy of one module with some of its channels, which read some of those before them."""
    parts = {getattr(module, key): part for key, part in _parts(module, name, channels, rows, columns)}
    return follow_shapes_(copied(module, parts))


def _parts(
    module: nn.Module, name: str, channels: Channels, rows: Kept, columns: Kept
) -> Iterator[tuple[str, Tensor]]:
    for key, tensor in by_channel(module):
        part = tensor.detach()
        if key == "weight" and (layout := channels.columns.get(name)):
            part = by_source(module, layout)[:, indices(layout, columns)]
            part = part.reshape(len(part), -1, *tensor.shape[2:])
        is_whole = rows.keys().isdisjoint(channels.rows[name])
        part = (part.clone() if is_whole else part[indices(channels.rows[name], rows)]).contiguous()
        yield key, nn.Parameter(part, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else part


def follow_shapes_(module: Any) -> nn.Module:
    """Sets the attributes that give a module's sizes, after its tensors have changed."""
    shape = next((each.shape for _, each in by_channel(module)), None)
    if shape is None:
        return module
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = shape
    elif isinstance(module, nn.Conv1d | nn.Conv2d):
        if 1 < module.groups == module.in_channels == module.out_channels:
            module.groups = shape[0]
        module.out_channels, module.in_channels = shape[0], shape[1] * module.groups
    elif isinstance(module, nn.LayerNorm):
        module.normalized_shape = tuple(shape)
    elif isinstance(module, nn.GroupNorm):
        module.num_channels = shape[0]
    elif isinstance(module, nn.PReLU):
        module.num_parameters = shape[0]
    elif isinstance(module, NORMS):
        module.num_features = shape[0]
    return module


def narrow_(model: nn.Module, channels: Channels, keep: Mapping[Group, Tensor]) -> None:
    """Keeps the channels where `keep` is true. A bias takes over a removed channel's constant, if it can."""
    kept = {group: mask.nonzero()[:, 0] for group, mask in keep.items()}
    with mode_of(model), torch.no_grad():
        for name, layout in channels.rows.items():
            module, read = model.get_submodule(name), channels.columns.get(name, ())
            if kept.keys().isdisjoint(layout + read):
                continue
            if read and _absorbs_constants(module):
                lost = channels.constants[name].nan_to_num(0)
                lost[indices(read, kept)] = 0
                module.bias.add_(by_source(module, read).sum(2) @ lost.to(module.bias))  # type: ignore[operator, arg-type]
            for key, part in list(_parts(module, name, channels, kept, kept)):
                setattr(module, key, part)
            follow_shapes_(module)


def _absorbs_constants(layer: Any) -> bool:
    """Zero padding makes a constant channel count for less at the border."""
    padding = getattr(layer, "padding", "valid")
    return layer.bias is not None and (padding == "valid" or not any(padding))


def _dead(model: nn.Module, channels: Channels, group: Group) -> Tensor:
    """The channels that can go with no change to what any layer computes."""
    dead = torch.ones(group.width, dtype=torch.bool)
    for name in channels.readers(group):
        layer, layout, constants = model.get_submodule(name), channels.columns[name], channels.constants[name]
        needless = constants.isfinite() if _absorbs_constants(layer) else constants == 0
        dead &= part_of(needless | ~by_source(layer, layout).any(2).any(0), layout, group).all(0).cpu()
    return dead


def remove_dead_units_(model: nn.Module, example: Example | None = None) -> None:
    """Until none is left, since removing one can kill others. A layer's last unit stays."""
    while True:
        channels = find_channels(model, example)
        dead = {group: _dead(model, channels, group) for group in channels.removable}
        keep = {group: ~each for group, each in dead.items() if each.any() and not each.all()}
        if not keep:
            break
        narrow_(model, channels, keep)
    left = [
        f"{group.layers[0]} ({group.obstacle})"
        for group in channels.groups
        if group.obstacle not in (None, OUTPUT) and _seems_dead(model, channels, group)
    ]
    if left:
        warnings.warn(f"these layers keep their dead units: {', '.join(left)}", stacklevel=3)


def _seems_dead(model: nn.Module, channels: Channels, group: Group) -> bool:
    weights: list[Any] = [model.get_submodule(name).weight for name in group.layers]
    silent = ~torch.stack([each.flatten(1).any(1) for each in weights]).any(0)
    return bool(silent.any() or (channels.readers(group) and _dead(model, channels, group).any()))
