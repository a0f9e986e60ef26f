"""The mean size of each example's own gradient, without a loop over the examples."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import grad, vmap
from torch.nn.utils import prune

from ...runtime.precision import widened
from ...surgery.calling import call_with
from ...surgery.kinds import PRUNABLE, form_of, is_dense
from ...surgery.layers import obstacle, stored, weight_shape
from ..batches import Batch

Scores = Callable[[Tensor, Tensor], Tensor]
Size = Callable[[Tensor], Tensor]
Call = tuple[Tensor, Tensor]  # of a layer: the size of its input, and its output

_ELEMENTS_AT_ONCE = 1 << 23  # of per-example gradients


@torch.enable_grad()
def mean_gradient_sizes(
    model: nn.Module, parameters: Iterable[Tensor], batches: Iterable[Batch], scores: Scores, size: Size
) -> dict[Tensor, Tensor]:
    """For each parameter, the mean over the examples of `size(d score / d parameter)`.

    `scores(outputs, targets)` has one number an example, and `size` is `torch.abs` or `torch.square`. The
    model must treat each example on its own, as in evaluation mode.

    A linear layer that sees each example once has gradients that are outer products, so their sizes sum to
    one matrix product. The other parameters' are formed by `vmap`, a few examples at a time.
    """
    sums = {each: torch.zeros_like(widened(each.detach())) for each in parameters}
    layers: list[nn.Module] | None = None
    count = 0
    with differentiable_in_evaluation(model):
        for x, y in batches:
            if layers is None:
                layers = _seen_once(model, x[:1], sums)
            done = _add_outer_products(model, layers, x, y, scores, size, sums)
            rest = {
                name: each for name, each in model.named_parameters() if each in sums and each not in done
            }
            for gradients in _gradients(model, rest, x, y, scores) if rest else ():
                for name, each in gradients.items():
                    sums[rest[name]] += size(widened(each)).sum(0)
            count += len(x)
    return {each: total.div_(count) for each, total in sums.items()}


def differentiable_in_evaluation(model: nn.Module) -> AbstractContextManager[Any]:
    """cuDNN's recurrent layers are not."""
    recurrent = any(isinstance(each, nn.RNNBase) for each in model.modules())
    return torch.backends.cudnn.flags(enabled=False) if recurrent else nullcontext()


@contextmanager
def _recording(layers: list[nn.Module], size: Size) -> Iterator[dict[Any, list[Call]]]:
    calls: dict[Any, list[Call]] = {layer: [] for layer in layers}

    def record(layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        calls[layer].append((size(widened([*args, *kwargs.values()][0].detach())), output))
        return output.clone()  # what follows may work in place

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record, prepend=True, with_kwargs=True))
        yield calls


def _seen_once(model: nn.Module, example: Tensor, wanted: dict[Tensor, Tensor]) -> list[nn.Module]:
    """The linear layers that get one row for one example, and whose parameters nothing else uses."""
    layers = [
        layer
        for layer in model.modules()
        if form_of(layer) in PRUNABLE and len(weight_shape(layer)) == 2 and not obstacle(layer)
        if {name for name, _ in layer.named_parameters()} <= {"weight", "weight_orig", "values", "bias"}
        if not prune.is_pruned(layer)
        if all(each in wanted for each in layer.parameters())
    ]
    place = example.device.type
    # Autocast's cache would hide a second use behind one cast.
    uncached = torch.autocast(place, enabled=torch.is_autocast_enabled(place), cache_enabled=False)
    with uncached, _recording(layers, torch.abs) as calls:
        uses = _uses(model(example))
    return [
        layer
        for layer in layers
        if _has_rows(calls[layer], 1) and all(uses[id(each)] == 1 for each in layer.parameters())
    ]


def _uses(output: Tensor) -> Counter[int]:
    """How many operations behind `output` read each leaf, by its id."""
    uses, seen, waiting = Counter[int](), set(), [output.grad_fn]
    while waiting:
        for node, _ in getattr(waiting.pop(), "next_functions", ()):
            if hasattr(node, "variable"):
                uses[id(node.variable)] += 1
            elif node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return uses


def _has_rows(calls: list[Call], count: int) -> bool:
    return len(calls) == 1 and calls[0][0].shape[:-1].numel() == count


def _add_outer_products(
    model: nn.Module,
    layers: list[nn.Module],
    x: Tensor,
    y: Tensor,
    scores: Scores,
    size: Size,
    sums: dict[Tensor, Tensor],
) -> set[Tensor]:
    """Returns the parameters that it dealt with."""
    if not layers:
        return set()
    with _recording(layers, size) as recorded:
        total = scores(model(x), y).sum()
    calls = {layer: each[0] for layer, each in recorded.items() if _has_rows(each, len(x))}
    outputs = [output for _, output in calls.values()]
    deltas = torch.autograd.grad(total, outputs, materialize_grads=True) if calls else ()
    for (layer, (inputs, _)), delta in zip(calls.items(), deltas, strict=True):
        inputs, delta = inputs.reshape(len(x), -1), size(widened(delta)).reshape(len(x), -1)
        if layer.bias is not None:
            sums[layer.bias] += delta.sum(0)
        weight = stored(layer, "weight")
        if is_dense(layer):
            torch.addmm(sums[weight], delta.T, inputs, out=sums[weight])
        else:  # its own backward pass forms the product, in its own layout
            output = layer.forward(inputs.to(weight.dtype))
            sums[weight] += torch.autograd.grad(output, weight, delta.to(output.dtype))[0]
    return {each for layer in calls for each in layer.parameters()}


def _gradients(
    model: nn.Module, parameters: dict[str, nn.Parameter], x: Tensor, y: Tensor, scores: Scores
) -> Iterator[dict[str, Tensor]]:
    """Each example's, stacked, in chunks."""

    def score(values: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return scores(call_with(model, values, x[None]), y[None])[0]

    values = {name: each.detach() for name, each in parameters.items()}
    chunk = max(_ELEMENTS_AT_ONCE // max(sum(each.numel() for each in values.values()), 1), 1)
    for xs, ys in zip(x.split(chunk), y.split(chunk), strict=True):
        try:
            with torch.no_grad(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                stacked = vmap(grad(score), (None, 0, 0))(values, xs, ys)
        except RuntimeError:  # vmap refuses control flow that depends on the data, and torch's RNNs
            yield from _one_by_one(model, parameters, xs, ys, scores)
        else:
            yield stacked


def _one_by_one(
    model: nn.Module, parameters: dict[str, nn.Parameter], x: Tensor, y: Tensor, scores: Scores
) -> Iterator[dict[str, Tensor]]:
    for example, target in zip(x.split(1), y.split(1), strict=True):
        score = scores(model(example), target)[0]
        gradients = torch.autograd.grad(score, list(parameters.values()), materialize_grads=True)
        yield {name: each.to_dense()[None] for name, each in zip(parameters, gradients, strict=True)}
