"""Pruning before training: SNIP (Lee et al., 2019) and approximate isometry (Lee et al., 2020)."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ...nn.sparse import SparseLayer
from ...ops.sparse import sparse_linear
from ...runtime.checks import check_finite, check_integer, check_module
from ...runtime.torch_compat import foreach_add_
from ...surgery.kinds import form_of, is_dense
from ...surgery.layers import layout_of, stored
from .ranking import Filter, Model, checked_density, largest_overall, make_sparse_, prunable_layers


def orthogonal_init_(model: Model) -> Model:
    """Orthogonal weights and zero biases, under which sensitivities compare across layers."""
    check_module("model", model)
    for layer in model.modules():
        if is_dense(layer):
            with torch.no_grad():  # `orthogonal_` takes neither half precision nor channels last
                layer.weight.copy_(nn.init.orthogonal_(torch.empty(layer.weight.shape)))
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return model


def snip_(
    model: Model, density: float, loss: Tensor | Iterable[Tensor], *, filter_fn: Filter | None = None
) -> Model:
    """Keeps the weights with the largest `|weight * gradient|` in the model, on sparse layers, in place.

    `loss` is a scalar that the model computed, or a generator of them, whose signed gradients are summed.

    >>> model = nn.Sequential(nn.Linear(10, 10))
    >>> sk.methods.snip_(model, 0.2, model(torch.randn(8, 10)).square().mean())[0].density
    0.2
    """
    density, layers = checked_density(density), prunable_layers(model, filter_fn)
    for name, layer in layers.items():
        if form_of(layer) != "dense" or not stored(layer, "weight").requires_grad:
            raise ValueError(f"{name} must be dense and trainable to be scored; spare it with filter_fn")
    weights = [stored(layer, "weight") for layer in layers.values()]
    wide = torch.promote_types(weights[0].dtype, torch.float32)
    totals = [torch.zeros_like(weight, dtype=wide) for weight in weights]
    for each in loss if isinstance(loss, Iterable) and not hasattr(loss, "shape") else [loss]:
        if not (isinstance(each, Tensor) and each.requires_grad and each.numel() == 1):
            raise ValueError(f"loss must be a scalar with a graph, or a generator of them; got {each!r:.80}")
        foreach_add_(totals, torch.autograd.grad(each, weights, materialize_grads=True))
    if not (any(total.any() for total in totals) and all(total.isfinite().all() for total in totals)):
        raise ValueError("loss must give the weights gradients that are finite and not all zero")

    scores = {}
    for (name, layer), weight, total in zip(layers.items(), weights, totals, strict=True):
        score = total.mul_(weight.detach())
        scores[name] = score.T if layout_of(layer).transposed else score
    return make_sparse_(model, list(layers.values()), largest_overall(scores, density))


@torch.enable_grad()
def repair_isometry_(model: Model, steps: int = 100, lr: float = 0.1) -> Model:
    """Moves each sparse layer's weights A towards orthogonal rows, with no data: descends `|A A^T - I|`.

    The rate falls to 0, since the gradient of a norm does not shrink near its minimum.
    """
    check_module("model", model)
    steps, lr = check_integer("steps", steps, 0), check_finite("lr", lr)
    layers = [layer for layer in model.modules() if isinstance(layer, SparseLayer)]
    if not layers:
        raise ValueError("model must hold a sparse layer; prune it first")
    for layer in layers:
        values = layer.values.detach().requires_grad_()
        for step in range(steps):
            gram = sparse_linear(layer.weight.detach().flatten(1), values, layer.pattern)
            error = torch.linalg.matrix_norm(gram - torch.eye(len(gram), device=gram.device))
            # By symmetry, the other factor of the product would give as much again.
            values.detach().sub_(torch.autograd.grad(error, values)[0], alpha=2 * lr * (1 - step / steps))
    return model
