"""L0 regularisation (Louizos, Welling and Kingma, 2018): the penalty, the costs and the export."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from ...nn.l0 import GatedLayer
from ...runtime.checks import check_module, checked_numbers
from ...surgery.calling import evaluating
from ...surgery.layers import SURELY_FASTER, converted, is_sparse_enough
from ...surgery.swap import replace
from .narrowing import remove_dead_units_

_LARGEST_LOG_ALPHA = math.log(100)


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


def export_l0(model: nn.Module) -> nn.Module:
    """A copy that computes what the model does in evaluation, with no gates.

    Dead units leave both of the layers that they join, and layers that are then sparse enough become sparse.
    """
    check_module("model", model)
    exported = nn.Sequential(deepcopy(model))  # a parent, should the model be a bare layer
    folded = {}
    for name, layer in _gated_layers(exported[0]).items():
        folded[layer] = layer.to_dense()
        if not folded[layer].weight.any():
            raise ValueError(f"every gate of layer {name!r} is closed; train with a weaker penalty on it")
    replace(exported, folded)
    remove_dead_units_(exported)
    sparse = [layer for layer in folded.values() if is_sparse_enough(layer, SURELY_FASTER)]
    replace(exported, {layer: converted(layer, "sparse") for layer in sparse})
    return exported[0].eval()
