"""Norms and moments of the examples' gradients, and the diagonal of the Gauss-Newton matrix."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import jacrev, vmap
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import Dataset

from ...runtime.checks import check_callable, check_integer, check_module
from ...runtime.precision import widened
from ...surgery.calling import evaluating
from ..batches import Batch, unpacked
from ..interface import Criterion
from ..outputs import Logits
from .gradients import Directions, Scores, Size, along, example_gradients, example_losses, mean_sizes

_MOST_OUTPUTS = 2048  # of an example, whose Hessian is formed
_DIRECTIONS_AT_ONCE = 16
_IGNORED = -100  # the label that `cross_entropy` passes over


def gradient_norms(
    model: nn.Module, data: Iterable[Any], criterion: Criterion = cross_entropy
) -> dict[str, Tensor]:
    """For each trainable parameter, by name: `(examples,)`, the L2 norm of each example's own gradient.

    `data` is a `DataLoader` or any iterable of `(inputs, targets)` batches, or of mappings with `labels`.
    An example's loss is `criterion` of it alone. The model runs in evaluation mode, and no `grad` changes.

    >>> batches = [(torch.randn(32, 20), torch.randint(4, (32,)))]
    >>> sk.methods.gradient_norms(nn.Linear(20, 4), batches)["weight"].shape
    torch.Size([32])
    """
    parameters, scores = _trainable(model), _losses(criterion)
    found: dict[Tensor, list[Tensor]] = {each: [] for each in parameters.values()}
    with evaluating(model):
        for part in example_gradients(Logits(model), found, _batches(data, model), scores):
            for parameter, squares in part.squared_norms():
                found[parameter].append(squares)
    return {name: torch.cat(found[each]).sqrt_() for name, each in parameters.items()}


def gradient_second_moment(
    model: nn.Module, data: Iterable[Any], criterion: Criterion = cross_entropy
) -> dict[str, Tensor]:
    """The mean square of the examples' gradients, in each parameter's shape: the empirical Fisher's diagonal.

    The arguments are those of `gradient_norms`.
    """
    return _means(model, data, _losses(criterion), [torch.square])[0]


def gradient_variance(
    model: nn.Module, data: Iterable[Any], criterion: Criterion = cross_entropy
) -> dict[str, Tensor]:
    """The variance of the examples' gradients, over their number, in each parameter's shape.

    The arguments are those of `gradient_norms`.
    """
    squares, means = _means(model, data, _losses(criterion), [torch.square, torch.positive])
    return {
        name: each.addcmul_(means[name], means[name], value=-1).clamp_min_(0)
        for name, each in squares.items()
    }


def gauss_newton_diagonal(
    model: nn.Module, data: Iterable[Any], criterion: Criterion = cross_entropy, *, samples: int | None = None
) -> dict[str, Tensor]:
    """The diagonal of the mean of `J.T @ H @ J` over the examples, in each parameter's shape.

    `J` is the Jacobian of an example's outputs, and `H` the Hessian of `criterion`, which must be convex, in
    those outputs. It takes a backward pass for each output, or with `samples` that many for an unbiased
    estimate. The other arguments are those of `gradient_norms`.
    """
    check_callable("criterion", criterion)
    samples = None if samples is None else check_integer("samples", samples, 1)

    def directions(outputs: Tensor, y: Tensor) -> Iterator[Tensor]:
        wide, width = widened(outputs), outputs[0].numel()
        root = _hessian_root(criterion, wide, y)
        for numbers in torch.arange(samples or width, device=wide.device).split(_DIRECTIONS_AT_ONCE):
            if samples is None:
                probes = one_hot(numbers, width)[:, None].to(wide.dtype)
            else:
                probes = (
                    wide.new_empty(len(numbers), len(wide), width)
                    .bernoulli_()
                    .sub_(0.5)
                    .mul_(2 / samples**0.5)
                )
            yield root(probes).reshape(-1, *outputs.shape)

    return _means(model, data, along, [torch.square], directions)[0]


def _hessian_root(criterion: Criterion, outputs: Tensor, y: Tensor) -> Callable[[Tensor], Tensor]:
    """Multiplies `(count, batch, outputs)` by each example's `S`, where `S @ S.T` is its Hessian."""
    if criterion is cross_entropy and outputs.dim() == 2:
        probabilities = outputs.softmax(1)
        weights = y.sum(1) if y.is_floating_point() else y != _IGNORED
        roots = (probabilities * weights[:, None]).sqrt()
        return lambda probe: (scaled := roots * probe) - probabilities * scaled.sum(2, keepdim=True)
    if (count := outputs[0].numel()) > _MOST_OUTPUTS:
        raise ValueError(
            f"an example may have at most {_MOST_OUTPUTS} outputs, unless they are a row of scores under "
            f"torch.nn.functional.cross_entropy; got {count}"
        )
    hessians = vmap(jacrev(jacrev(criterion)))(outputs[:, None], y[:, None]).reshape(-1, count, count)
    values, vectors = torch.linalg.eigh(hessians)
    if (values < -(torch.finfo(values.dtype).eps ** 0.5) * values.abs().max().clamp_min(1)).any():
        raise ValueError("criterion must be convex in the outputs; its Hessian has a negative eigenvalue")
    root = vectors * values.clamp_min(0).sqrt()[:, None]
    return lambda probe: torch.einsum("nij,knj->kni", root, probe).to(root.dtype)


def _means(
    model: nn.Module,
    data: Iterable[Any],
    scores: Scores,
    sizes: list[Size],
    directions: Directions | None = None,
) -> list[dict[str, Tensor]]:
    parameters = _trainable(model)
    with evaluating(model):
        found = mean_sizes(
            Logits(model), parameters.values(), _batches(data, model), scores, sizes, directions
        )
    return [{name: means[each] for name, each in parameters.items()} for means in found]


def _losses(criterion: Criterion) -> Scores:
    check_callable("criterion", criterion)
    return partial(example_losses, criterion)


def _trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    check_module("model", model)
    if not (parameters := {name: each for name, each in model.named_parameters() if each.requires_grad}):
        raise ValueError("model must have a parameter that requires a gradient; got none")
    return parameters


def _batches(data: Iterable[Any], model: nn.Module) -> Iterator[Batch]:
    if isinstance(data, Dataset) or not isinstance(data, Iterable):
        raise TypeError(f"data must be a DataLoader or an iterable of batches; got {type(data).__name__}")
    device, count = next(model.parameters()).device, 0
    for batch in data:
        x, y, _ = unpacked(batch, model)
        if (isinstance(x, Tensor) and not x.dim()) or len(x) != len(y):
            raise ValueError(f"a batch of data must have a target for each input, and so {len(y)} inputs")
        if len(y):
            count += len(y)
            yield x.to(device), y.to(device)
    if not count:
        raise ValueError("data must hold at least one example; got none")
