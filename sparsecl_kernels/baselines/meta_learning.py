"""The inner loops of OML and ANML, and the online head, as a careful user writes them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy, linear, one_hot


def unrolled_head(
    head: nn.Linear, features: Tensor, labels: Tensor, outer: Tensor, lr: float, exact: bool
) -> Tensor:
    """The logits of `outer` after a step on each row of `features`, with the gradient written out."""
    weight: Tensor = head.weight
    bias: Tensor = head.bias
    for row, target in zip(features, one_hot(labels, head.out_features), strict=True):
        error = torch.addmv(bias, weight, row).softmax(0) - target
        if not exact:
            row, error = row.detach(), error.detach()
        step = error * -lr  # on the vector, since backward would scale the whole matrix
        weight, bias = torch.addr(weight, step, row), bias + step
    return linear(outer, weight, bias)


def unrolled_network(
    network: nn.Module,
    head: nn.Linear,
    select: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    gates: Tensor,
    labels: Tensor,
    lr: float,
    exact: bool,
) -> Tensor:
    """The logits of the rest of `x` after a step of `network` and `head` on each labelled row."""
    names = [name for name, _ in network.named_parameters()]
    fast: list[Tensor] = [*network.parameters(), head.weight, head.bias]

    def logits(inputs: Tensor, gate: Tensor) -> Tensor:
        features = functional_call(network, dict(zip(names, fast, strict=False)), (inputs,))
        return linear(select(features, gate), *fast[-2:])

    sizes = [1] * len(labels) + [len(x) - len(labels)]
    *steps, outer = zip(x.split(sizes), gates.split(sizes), strict=True)
    for step, label in zip(steps, labels.split(1), strict=True):
        moves = torch.autograd.grad(cross_entropy(logits(*step), label) * -lr, fast, create_graph=exact)
        fast = [each + move for each, move in zip(fast, moves, strict=True)]
    return logits(*outer)


def learn_online(head: nn.Module, optimizer: torch.optim.Optimizer, features: Tensor, labels: Tensor) -> None:
    with torch.enable_grad():
        for row, label in zip(features.split(1), labels.split(1), strict=True):
            optimizer.zero_grad()
            cross_entropy(head(row), label).backward()
            optimizer.step()
