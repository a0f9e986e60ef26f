"""How much the model's output suffers from an error in each output of each layer."""

from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ..surgery.layers import stored, weight_shape
from .batches import Batch
from .outputs import TEMPERATURE, are_logits, named_outputs, real_rows
from .passes import intercepted, own_output
from .regression import features_of
from .spilling import Scratch

_MOST_BATCHES = 8
_SMOOTHING = 0.3  # the share of a layer's mean in each output's figure, which few samples leave noisy


def sensitivities(
    model: nn.Module, layers: Iterable[nn.Module], batches: Sequence[Batch], scratch: Scratch
) -> dict[nn.Module, Tensor]:
    """For each layer, `(outputs,)`: the loss that a unit of squared error in one row of that output causes.

    It is the diagonal of the Gauss-Newton matrix, from the gradients of random projections of the model's
    output. Logits count by their divergence. A layer that no gradient reaches counts as the least.
    """
    sums = {
        layer: torch.zeros(weight_shape(layer)[0], device=stored(layer, "weight").device) for layer in layers
    }
    rows = dict.fromkeys(sums, 0)

    def tapped(batch: Batch, tap: Tensor, layer: nn.Module, x: Tensor) -> Tensor:
        def add(gradient: Tensor) -> None:
            gradient = features_of(layer, batch, gradient)
            sums[layer] += gradient.square().sum(0)
            rows[layer] += len(gradient)

        y = own_output(layer, x) + tap
        if y.requires_grad:
            y.register_hook(add)
        return y

    trainable = not any(parameter.is_inference() for parameter in model.parameters())
    for batch in batches[:: -(-len(batches) // _MOST_BATCHES)] if trainable else ():
        tap = torch.zeros((), requires_grad=True)  # gives every layer a gradient, and no parameter one
        with (
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(scratch.pack, scratch.unpack),
            intercepted(sums, partial(tapped, batch, tap)),
        ):
            projections = [_projection(batch, *each) for each in named_outputs(batch.through(model)).items()]
        if projections := [each for each in projections if each.requires_grad]:
            torch.autograd.grad(projections, tap, allow_unused=True)

    means = {layer: sums[layer] / max(rows[layer], 1) for layer in sums}
    reached = {layer: each for layer, each in means.items() if 0 < each.mean() < torch.inf}
    least = min((float(each.mean()) for each in reached.values()), default=1.0)
    return {
        layer: each.lerp(each.mean(), _SMOOTHING) if layer in reached else torch.full_like(each, least)
        for layer, each in means.items()
    }


def _projection(batch: Batch, name: str, output: Tensor) -> Tensor:
    rows = real_rows(batch, output)
    with torch.no_grad():
        noise = torch.randn_like(rows)
        if are_logits(name, rows):
            probabilities = (rows / TEMPERATURE).softmax(1)
            noise *= probabilities.sqrt()
            noise.addcmul_(probabilities, noise.sum(1, keepdim=True), value=-1)
        else:
            noise /= rows.square().mean().mul(rows.shape[1]).sqrt().clamp_min(1e-12)
    return (rows * noise).sum()
