"""L0 regularisation (Louizos, Welling and Kingma, 2018): the penalty, the costs and the export."""

import math
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...nn.l0 import GatedLayer, L0Conv2d, L0Linear
from ...nn.parts import mode_of
from ...ops.gates import TEMPERATURE
from ...runtime.checks import check_choice, check_module, checked_numbers
from ...surgery.calling import copied, evaluating
from ...surgery.conversion import convert_, convertible
from ...surgery.layers import SURELY_FASTER, converted, is_sparse_enough
from ...surgery.swap import replace
from .channels import OUTPUT, Group, find_channels
from .narrowing import remove_dead_units_
from .ranking import Filter, Model
from .tracing import Example, TracingError

_LARGEST_LOG_ALPHA = math.log(100)


def l0_(
    model: Model,
    gates: str = "channel",
    *,
    droprate_init: float = 0.5,
    temperature: float = TEMPERATURE,
    filter_fn: Filter | None = None,
    example: Example | None = None,
) -> Model:
    """Swaps `Linear` and `Conv2d` layers for L0 ones, in place, with the same outputs in evaluation.

    With "channel", the layers that read removable channels get input gates, and those that read the same
    channels share them, so that `export_l0` can remove each closed channel. "input", "output" and "weight"
    give every layer gates of its own. `example` is one batch of any shape, as for `EarlyBird`.

    >>> model = sk.methods.l0_(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)))
    >>> model[2].log_alpha.shape
    torch.Size([8])
    """
    check_choice("gates", gates, ("channel", "input", "output", "weight"))
    layers, sources = convertible(model, filter_fn, "l0_"), dict[str, Group]()
    if gates == "channel":
        layers, sources = _readers(model, layers, example)
    options: dict[str, Any] = {"droprate_init": droprate_init, "temperature": temperature}
    successors, shared = {}, dict[Group, nn.Parameter]()
    with mode_of(model):
        for name, layer in layers.items():
            kind = L0Linear if isinstance(layer, nn.Linear) else L0Conv2d
            gated = kind.from_dense(layer, gates="input" if gates == "channel" else gates, **options)
            if name in sources:
                gated.log_alpha = shared.setdefault(sources[name], gated.log_alpha)
            successors[layer] = gated
    return convert_(model, successors)


def _readers(
    model: nn.Module, layers: dict[str, Any], example: Example | None
) -> tuple[dict[str, Any], dict[str, Group]]:
    """The layers that read removable channels; and their group, for those with one input for each of it."""
    channels = find_channels(model, example)
    wanted = {name for group in channels.removable for name in channels.readers(group)}
    if not (readers := {name: layer for name, layer in layers.items() if name in wanted}):
        raise ValueError('model has no channels that can be removed; choose other gates, such as "weight"')
    made = {
        name for name, rows in channels.rows.items() if any(each.obstacle in (None, OUTPUT) for each in rows)
    }
    if left := [name for name in layers if name not in wanted | made]:
        warnings.warn(f"l0_ can remove no channel on either side of {', '.join(left)}", stacklevel=3)
    first = {name: channels.columns[name][0] for name in readers}
    return readers, {
        name: group for name, group in first.items() if group.width == layers[name].weight.shape[1]
    }


def _gated_layers(model: nn.Module) -> dict[str, Any]:
    check_module("model", model)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, GatedLayer)}
    if not layers:
        raise ValueError("model must hold an L0Linear or an L0Conv2d")
    return layers


def layerwise_l0_penalty(model: nn.Module, strengths: Sequence[float]) -> Tensor:
    """A scalar: each L0 layer's expected weights times its strength, in the order of `model.modules()`."""
    layers = _gated_layers(model).values()
    if len(strengths := checked_numbers("strengths", strengths)) != len(layers):
        raise ValueError(f"strengths must have one number for each of {len(layers)} layers; got {strengths}")
    terms = [layer.expected_l0() * strength for layer, strength in zip(layers, strengths, strict=True)]
    return sum(terms[1:], terms[0])


@torch.no_grad()
def clamp_gates_(model: nn.Module) -> None:
    """After each step: keeps the gates where they still have a gradient."""
    for layer in _gated_layers(model).values():
        layer.log_alpha.clamp_(-_LARGEST_LOG_ALPHA, _LARGEST_LOG_ALPHA)


@torch.no_grad()
def expected_flops(model: nn.Module, *inputs: Any) -> float:
    """The multiplications and additions that the L0 layers are expected to need for these inputs.

    Each layer counts its own gates only. The model is run in evaluation mode, and left as it was.
    """
    flops = []

    def count(layer: Any, _: Any, output: Tensor) -> None:
        weights, units = float(layer.expected_l0()), len(layer.weight)
        open_units = weights * units / layer.weight.numel() if layer.gates == "output" else units
        # A sum has one addition fewer than terms, unless there is a bias.
        flops.append((2 * weights - open_units * (layer.bias is None)) * (output.numel() // units))

    with ExitStack() as stack:
        for layer in _gated_layers(model).values():
            stack.enter_context(layer.register_forward_hook(count))
        with evaluating(model):
            model(*inputs)
    return sum(flops)


def export_l0(model: nn.Module, example: Example | None = None) -> nn.Module:
    """A copy that computes what the model does in evaluation, with no gates.

    Dead units leave all of the layers that they join, and layers that are then sparse enough become sparse.
    `example` is one batch of any shape, as for `EarlyBird`.
    """
    check_module("model", model)
    exported = nn.Sequential(copied(model))  # a parent, should the model be a bare layer
    folded = {}
    for name, layer in _gated_layers(exported[0]).items():
        folded[layer] = layer.to_dense()
        if not folded[layer].weight.any():
            raise ValueError(f"every gate of layer {name!r} is closed; train with a weaker penalty on it")
    replace(exported, folded)
    try:
        remove_dead_units_(exported[0], example)
    except TracingError as error:
        warnings.warn(f"export_l0 removes no units, since {error}", stacklevel=2)
    sparse = [layer for layer in folded.values() if is_sparse_enough(layer, SURELY_FASTER)]
    replace(exported, {layer: converted(layer, "sparse") for layer in sparse})
    return exported[0].eval()
