"""SupSup on a ReLU perceptron in plain PyTorch, with each layer's float masks kept as one matrix."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from .supermask import supermask, superpose


def perceptron(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    x = x.flatten(1)
    for weight in weights[:-1]:
        x = linear(x, weight).relu_()
    return linear(x, weights[-1])


def under_every_mask(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """`(samples, outputs, tasks)`, from masked weights `(tasks, outputs, inputs)`."""
    x = linear(x.flatten(1), weights[0].flatten(0, 1)).unflatten(1, weights[0].shape[:2]).transpose(0, 1)
    for weight in weights[1:]:
        x = x.relu_() @ weight.mT
    return x.permute(1, 2, 0)


class Trainer:
    """RMSprop on the scores, which it changes in place."""

    def __init__(self, weights: Sequence[Tensor], scores: Sequence[Tensor]) -> None:
        self.weights, self.scores = weights, [each.requires_grad_() for each in scores]
        self.optimizer = torch.optim.RMSprop(self.scores)

    def fit(self, batches: Iterable[tuple[Tensor, Tensor]], rates: Iterable[float]) -> Tensor:
        losses = []
        for rate, (x, labels) in zip(rates, batches, strict=False):
            loss = cross_entropy(perceptron(x, list(map(supermask, self.weights, self.scores))), labels)
            self.optimizer.param_groups[0]["lr"] = rate
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses)


def one_shot(
    x: Tensor,
    weights: Sequence[Tensor],
    masks: Sequence[Tensor],
    num_classes: int,
    mix: Callable[[Tensor, Tensor, Tensor], Tensor] = superpose,
) -> int:
    """The task whose share of the superposition most lowers the superfluous outputs."""
    alpha = x.new_full((len(masks[0]),), 1 / len(masks[0]), requires_grad=True)
    with torch.enable_grad():
        outputs = perceptron(
            x, [mix(weight, each, alpha) for weight, each in zip(weights, masks, strict=True)]
        )
        outputs = torch.cat([outputs[:, :num_classes].detach(), outputs[:, num_classes:]], dim=1)
        return int(torch.autograd.grad(outputs.logsumexp(1).mean(), alpha)[0].argmin())
