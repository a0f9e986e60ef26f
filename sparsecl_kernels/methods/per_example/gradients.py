"""Each example's own gradient, without a loop over the examples.

A linear layer that sees each example once has gradients that are outer products, which are never formed.
The other parameters' are formed by `vmap`, a few examples at a time.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.func import grad, vmap
from torch.nn.functional import cross_entropy
from torch.nn.utils import prune

from ...formats.pattern import UNSTRUCTURED
from ...nn.sparse import SparseLinear
from ...ops.dense import quick_linear
from ...ops.sparse import sampled_product
from ...runtime.precision import widened
from ...runtime.torch_compat import base_of, may_autocast, version_of
from ...surgery.calling import call_with, quick_forward, substituted
from ...surgery.kinds import PRUNABLE, form_of, is_dense
from ...surgery.layers import obstacle, stored, weight_shape
from ..batches import Batch
from ..interface import Criterion

Scores = Callable[[Tensor, Tensor], Tensor]  # from outputs and targets, one number an example
# From a batch's outputs and targets, stacks `(count, *outputs.shape)` of vectors in the space of the outputs.
Directions = Callable[[Tensor, Tensor], Iterable[Tensor]]
Size = Callable[[Tensor], Tensor]  # element-wise, and such that the size of a product is that of the sizes

_ELEMENTS_AT_ONCE = 1 << 23  # of per-example gradients


class Call(NamedTuple):
    """Of a layer: its input, torch's count of writes to that, and the place of its output in the graph."""

    inputs: Tensor
    version: int
    place: Any


class OuterProducts(NamedTuple):
    """A linear layer's `inputs` `(batch, in)`, and its output's gradients `(directions, batch, out)`."""

    layer: Any
    inputs: Tensor
    deltas: Tensor

    def sums(self, size: Size) -> Iterator[tuple[Tensor, Tensor]]:
        """For each parameter, of the gradients' sizes over the examples and the directions."""
        inputs, delta = size(self.inputs), size(self.deltas)
        delta = delta[0] if len(delta) == 1 else delta.sum(0)
        if self.layer.bias is not None:
            yield self.layer.bias, delta.sum(0)
        with _without_autocast(inputs):
            total = _weight_gradient(self.layer, inputs, delta)
        yield stored(self.layer, "weight"), total

    def squared_norms(self) -> Iterator[tuple[Tensor, Tensor]]:
        """For each parameter, `(batch,)`."""
        layer, weight = self.layer, stored(self.layer, "weight")
        inputs, delta = self.inputs.square(), self.deltas[0].square()
        if layer.bias is not None:
            yield layer.bias, delta.sum(1)
        if form_of(layer) == "dense" or getattr(layer, "straight_through", False):
            yield weight, delta.sum(1) * inputs.sum(1)
            return
        # With weights of 1 and no bias, an output is the sum of the inputs that it reads.
        counting = {
            name: torch.full_like(each, each is weight, dtype=inputs.dtype)
            for name, each in layer.named_parameters()
        }
        with _without_autocast(inputs), substituted(layer, counting):
            read = layer.forward(inputs)
        yield weight, (delta * read).sum(1)


def _weight_gradient(layer: Any, inputs: Tensor, delta: Tensor) -> Tensor:
    if is_dense(layer):
        return quick_linear(delta.T, inputs.T, None)
    if isinstance(layer, SparseLinear):
        pattern = layer.pattern
        return sampled_product(delta, inputs, pattern.crow, pattern.col, *(pattern.block or UNSTRUCTURED))
    with torch.enable_grad():  # its own backward pass forms the product, in its own layout
        output = layer.forward(inputs.to((weight := stored(layer, "weight")).dtype))
        return widened(torch.autograd.grad(output, weight, delta.to(output.dtype))[0])


def _without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(like.device.type, enabled=False) if may_autocast() else nullcontext()


class Stacked(NamedTuple):
    """For each of some parameters, the gradients of a few examples."""

    gradients: dict[Tensor, Tensor]

    def sums(self, size: Size) -> Iterator[tuple[Tensor, Tensor]]:
        return ((key, size(widened(each)).sum(0)) for key, each in self.gradients.items())

    def squared_norms(self) -> Iterator[tuple[Tensor, Tensor]]:
        for key, each in self.gradients.items():
            yield key, torch.linalg.vector_norm(widened(each).unsqueeze(-1).flatten(1), dim=1).square()


def example_losses(criterion: Criterion, outputs: Tensor, y: Tensor) -> Tensor:
    """`(batch,)`: the criterion of each example alone."""
    if criterion is cross_entropy and outputs.dim() == 2:
        return cross_entropy(outputs, y, reduction="none")
    return torch.vmap(criterion)(outputs[:, None], y[:, None])


def along(outputs: Tensor, direction: Tensor) -> Tensor:
    """The scores that go with `Directions`."""
    return (outputs * direction).reshape(len(outputs), -1).sum(1)


def mean_sizes(
    model: nn.Module,
    parameters: Collection[Tensor],
    batches: Iterable[Batch],
    scores: Scores,
    sizes: Sequence[Size],
    directions: Directions | None = None,
) -> list[dict[Tensor, Tensor]]:
    """For each size and parameter, the mean over the examples of `size(d score / d parameter)`."""
    count, totals = 0, [dict[Tensor, Tensor]() for _ in sizes]

    def counted() -> Iterator[Batch]:
        nonlocal count
        for x, y in batches:
            count += len(x)
            yield x, y

    for part in example_gradients(model, parameters, counted(), scores, directions):
        for size, sums in zip(sizes, totals, strict=True):
            for parameter, each in part.sums(size):
                sums[parameter] = sums[parameter].add_(each) if parameter in sums else each
    return [{each: total.div_(count) for each, total in sums.items()} for sums in totals]


@torch.enable_grad()
def example_gradients(
    model: nn.Module,
    parameters: Collection[Tensor],
    batches: Iterable[Batch],
    scores: Scores,
    directions: Directions | None = None,
) -> Iterator[OuterProducts | Stacked]:
    """Those of `scores`, for the batches' targets or else for each of the `directions` in their place.

    The model must treat each example on its own, as in evaluation mode.
    """
    wanted, layers = set(parameters), None
    named = {name: each for name, each in model.named_parameters() if each in wanted}
    with differentiable_in_evaluation(model):
        for x, y in batches:
            if layers is None:
                layers = _seen_once(model, x[:1], wanted)
                # Detached, or a layer's own backward pass would form its weight's gradient too.
                held = {each for own in layers.values() for each in own}
                detached = {name: each.detach() for name, each in named.items() if each in held}
            with _recording(layers) as recorded, torch.set_grad_enabled(bool(layers)):
                outputs = call_with(model, detached, x)
            calls = {layer: each[0] for layer, each in recorded.items() if _has_rows(each, len(x))}
            done = {each for layer in calls for each in layers[layer]}
            rest = {name: each for name, each in named.items() if each not in done}
            for some in (y[None],) if directions is None else directions(outputs.detach(), y):
                if calls and directions is None:
                    yield from _outer_products(calls, scores(outputs, y).sum(), None)
                elif calls:
                    yield from _outer_products(calls, outputs, some.to(outputs.dtype))
                for each in some if rest else ():
                    for gradients in _gradients(model, rest, x, each, scores):
                        yield Stacked({rest[name]: stacked for name, stacked in gradients.items()})


def differentiable_in_evaluation(model: nn.Module) -> AbstractContextManager[Any]:
    """cuDNN's recurrent layers are not."""
    recurrent = any(isinstance(each, nn.RNNBase) for each in model.modules())
    return torch.backends.cudnn.flags(enabled=False) if recurrent else nullcontext()


@contextmanager
def _recording(layers: Collection[nn.Module]) -> Iterator[dict[Any, list[Call]]]:
    calls: dict[Any, list[Call]] = {layer: [] for layer in layers}

    def forward(layer: nn.Module, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (inputs,) = *args, *kwargs.values()
        output = quick_forward(layer, inputs)
        if not output.requires_grad:
            output = output.detach().requires_grad_()
        place = output if output.is_leaf else get_gradient_edge(output)
        calls[layer].append(Call(inputs.detach(), version_of(inputs), place))
        # What follows may work in place, which a leaf refuses and which takes a view out of the graph.
        return output.clone() if output.is_leaf or base_of(output) is not output else output

    try:
        for layer in layers:
            vars(layer)["forward"] = partial(forward, layer)
        yield calls
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _seen_once(model: nn.Module, example: Tensor, wanted: set[Tensor]) -> dict[nn.Module, list[nn.Parameter]]:
    """The linear layers that get one row for one example, and whose parameters nothing else uses."""
    layers = [
        layer
        for layer in model.modules()
        if form_of(layer) in PRUNABLE and len(weight_shape(layer)) == 2 and not obstacle(layer)
        if {name for name, _ in layer.named_parameters()} <= {"weight", "weight_orig", "values", "bias"}
        if not prune.is_pruned(layer)
        if all(each in wanted for each in layer.parameters())
    ]
    if not layers:
        return {}
    place = example.device.type
    # Autocast's cache would hide a second use behind one cast.
    uncached = torch.autocast(place, enabled=torch.is_autocast_enabled(place), cache_enabled=False)
    with uncached, _recording(layers) as calls:
        uses = _uses(model(example))
    return {
        layer: list(layer.parameters())
        for layer in layers
        if _has_rows(calls[layer], 1) and all(uses[id(each)] == 1 for each in layer.parameters())
    }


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
    if len(calls) != 1 or version_of(calls[0].inputs) != calls[0].version:
        return False
    return calls[0].inputs.shape[:-1].numel() == count


def _outer_products(
    calls: dict[Any, Call], end: Tensor, directions: Tensor | None
) -> Iterator[OuterProducts]:
    """From the gradient of the scalar `end`, or from those of its products with `directions`."""
    places = [call.place for call in calls.values()]

    def deltas(direction: Tensor | None) -> list[Tensor]:
        found = torch.autograd.grad(end, places, direction, retain_graph=True, allow_unused=True)
        return [
            call.inputs.new_zeros(*call.inputs.shape[:-1], weight_shape(layer)[0]) if each is None else each
            for each, (layer, call) in zip(found, calls.items(), strict=True)
        ]

    if directions is None:
        stacks = [each[None] for each in deltas(None)]
    else:
        try:
            with _vmap_quietly():
                stacks = vmap(deltas)(directions)
        except RuntimeError:  # not every backward pass can be batched
            stacks = [torch.stack(each) for each in zip(*map(deltas, directions), strict=True)]
    for (layer, call), stack in zip(calls.items(), stacks, strict=True):
        inputs = widened(call.inputs).reshape(-1, call.inputs.shape[-1])
        yield OuterProducts(layer, inputs, widened(stack).reshape(len(stack), len(inputs), -1))


@contextmanager
def _vmap_quietly() -> Iterator[None]:
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield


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
            with _vmap_quietly():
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
