"""The per-example quantities and CLNP, against the same algebra in plain PyTorch."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from ...baselines.clnp import NarrowPerceptron
from ...baselines.models import PackedLinear
from ...baselines.onednn import linear_on_onednn
from ...baselines.per_example import second_moment
from ...compress import densify_, sparsify_
from ...experiments.learners.bases.learner import perceptron
from ...experiments.learners.clnp import Settings
from ...methods import (
    CLNP,
    Continual,
    gauss_newton_diagonal,
    gradient_norms,
    gradient_second_moment,
    gradient_variance,
)
from ...runtime.bits import pack_bits
from ...surgery.calling import quick_forward
from ...surgery.swap import replace
from ..case import Case, Race, assert_matches

_PIXELS, _CLASSES = 784, 10
_RATE = 1e-5
_FINISHED, _TAKEN = 9, (62, 38)  # tasks, and the units that each holds: about as on permuted MNIST
_PRODUCTS: dict[str, Any] = {"same algebra": linear, "same algebra, oneDNN": linear_on_onednn}
_QUANTITIES: dict[str, Any] = {
    "norms": gradient_norms,
    "variance": gradient_variance,
    "Gauss-Newton": gauss_newton_diagonal,
}

Step = Callable[[], Tensor]


def _batch(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.randn(size, _PIXELS, device=device), torch.randint(_CLASSES, (size,), device=device)


def _stepper(method: Continual, batch: tuple[Tensor, Tensor]) -> Step:
    optimizer = method.train().optimizer(_RATE)

    def step() -> Tensor:
        optimizer.zero_grad()
        (loss := method.loss(*batch)).backward()
        method.step(optimizer)
        return loss

    return step


def _agreeing(ours: Step, theirs: Step) -> Callable[[], None]:
    """A loss shows a wrong step only afterwards."""
    return lambda: assert_matches(*([step() for _ in range(4)] for step in (ours, theirs)))


def _perceptron_and_data(density: float, batches: int, device: torch.device) -> tuple[Any, list[Any]]:
    model = perceptron((_PIXELS, 256, 256, _CLASSES)).to(device)
    return sparsify_(model, density) if density < 1 else model, [_batch(128, device) for _ in range(batches)]


def _fisher(density: float, batches: int, device: torch.device) -> Race:
    model, data = _perceptron_and_data(density, batches, device)
    dense = densify_(deepcopy(model)) if density < 1 else model
    baselines = {name: partial(second_moment, dense, data, product) for name, product in _PRODUCTS.items()}

    def check() -> None:
        ours, theirs = gradient_second_moment(model, data), baselines["same algebra"]()
        for (name, got), want, weight in zip(ours.items(), theirs, dense.parameters(), strict=True):
            assert_matches(got, want[weight != 0] if name.endswith("values") else want)

    return Race(partial(gradient_second_moment, model, data), baselines, check)


def _against_backward(quantity: Callable[..., Any], density: float, device: torch.device) -> Race:
    """Its cost in forward and backward passes. The last bias has a closed form to be checked against."""
    model, data = _perceptron_and_data(density, 8, device)
    parameters = list(model.parameters())

    def backward() -> None:
        for x, y in data:
            for step in model:
                x = quick_forward(step, x)
            torch.autograd.grad(cross_entropy(x, y), parameters)

    def check() -> None:
        x = data[0][0][:1]
        copies = [(x.expand(_CLASSES, -1), torch.arange(_CLASSES, device=device))]
        bias = f"{len(model) - 1}.bias"
        got, p = quantity(model, copies)[bias], model(x).softmax(1)[0].detach()
        errors = p - torch.eye(_CLASSES, device=device)
        known = {gradient_norms: errors.norm(dim=1), gradient_variance: errors.var(0, correction=0)}
        assert_matches(got, known.get(quantity, p * (1 - p)))

    return Race(partial(quantity, model, data), {"a backward pass": backward}, check)


def _after_many_tasks(device: torch.device) -> CLNP:
    """With the default run's widths. Each task holds the next few units.

    At worst, as here, it also reads all of the earlier ones in the first layer.
    """
    method = CLNP(perceptron((_PIXELS, *Settings.hidden, _CLASSES)).to(device), recruits=Settings.recruits)
    for depth, (width, taken) in enumerate(zip(Settings.hidden, _TAKEN, strict=True)):
        ages = (torch.arange(_FINISHED)[:, None] - torch.arange(width) // taken).to(device)
        method.memory[f"masks.{depth}"] = pack_bits(ages == 0 if depth else ages >= 0)
    method.num_tasks = _FINISHED
    return method


def _clnp_inference(size: int, device: torch.device) -> Race:
    x, method = _batch(size, device)[0], _after_many_tasks(device)
    networks = {"same algebra": method.subnetwork(_FINISHED - 1)}
    if PackedLinear.suits(x):
        networks["same algebra, oneDNN"] = packed = method.subnetwork(_FINISHED - 1)
        replace(
            packed, {each: PackedLinear(each, size) for each in packed.modules() if type(each) is nn.Linear}
        )
    baselines = {name: torch.no_grad()(partial(each, x)) for name, each in networks.items()}
    return Race(torch.no_grad()(partial(method, x, _FINISHED - 1)), baselines)


def _clnp_step(device: torch.device) -> Race:
    method, (x, y) = _after_many_tasks(device), _batch(Settings.batch, device)
    layers = [each for each in method.model.modules() if isinstance(each, nn.Linear)]
    ages = [
        torch.arange(width) - _FINISHED * taken for width, taken in zip(Settings.hidden, _TAKEN, strict=True)
    ]
    old = [ages[0] < 0, torch.zeros_like(ages[1], dtype=torch.bool)]
    own = [(each >= 0) & (each < most) for each, most in zip(ages, Settings.recruits, strict=True)]

    def plain_stepper(product: Any) -> Step:
        network = NarrowPerceptron(layers, old, own, product)
        optimizer = torch.optim.Adam(network.parameters(), _RATE, fused=True)

        def step() -> Tensor:
            optimizer.zero_grad()
            (loss := cross_entropy(network(x), y)).backward()
            network.step(optimizer, method.l1[0])
            return loss

        return step

    method.begin_task()
    ours, baselines = (
        _stepper(method, (x, y)),
        {name: plain_stepper(each) for name, each in _PRODUCTS.items()},
    )
    return Race(ours, baselines, _agreeing(ours, baselines["same algebra"]))


_case = partial(Case, "continual", quick=False)
CASES = [
    _case("per-example Fisher, 784-256-256, batch 128", partial(_fisher, 1, 1)),
    _case("per-example Fisher, 784-256-256, 16 batches", partial(_fisher, 1, 16)),
    _case("per-example Fisher, density 0.1, 16 batches", partial(_fisher, 0.1, 16)),
    *(
        _case(f"per-example {name}, density {density}", partial(_against_backward, quantity, density))
        for name, quantity in _QUANTITIES.items()
        for density in (1, 0.1)
    ),
    _case("clnp step, tenth task", _clnp_step),
    _case("clnp inference, ninth task, batch 256", partial(_clnp_inference, 256), quick=True),
    _case("clnp inference, ninth task, batch 1", partial(_clnp_inference, 1)),
]
