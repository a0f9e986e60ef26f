"""Gaussian weight samples, and a step of UCB, against eager and compiled PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...baselines import bayesian as plain
from ...experiments.learners.ucb import BayesianRecipe, PlainUCB, bayesian_perceptron
from ...methods.continual.ucb import UCB
from ...ops.gaussian import PRIOR, gaussian_sample
from ...runtime.backend import use_backend
from ..case import Case, Race, assert_matches

_CLASSES, _BATCHES = 10, 400


def _compiled(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """On a CPU, torch's own generator is faster than the compiler's."""
    return torch.compile(function, dynamic=False, options={"fallback_random": device.type == "cpu"})


def sample_race(count: int, device: torch.device) -> Race:
    mu, rho, grad = (torch.randn(count, device=device) for _ in range(3))
    inputs = [(mu / 10).requires_grad_(), (rho - 3).requires_grad_()]
    grads = grad, grad.new_full((), 1e-3)

    def step(sampler: Callable[..., Any]) -> object:
        outputs = sampler(*inputs, prior=PRIOR)
        return *outputs, *torch.autograd.grad(outputs, inputs, grads)

    def check() -> None:
        # The baselines draw other noise, so the answer comes from the reference, under the same seed.
        seeded = partial(gaussian_sample, seed=1)
        with use_backend("reference"):
            expected = step(seeded)
        assert_matches(step(seeded), expected)

    baselines = {"eager": plain.gaussian_sample, "compiled": _compiled(plain.gaussian_sample, device)}
    return Race(
        partial(step, gaussian_sample), {name: partial(step, each) for name, each in baselines.items()}, check
    )


def ucb_race(widths: tuple[int, ...], batch: int, device: torch.device) -> Race:
    """In the second task, where the rates are scaled."""
    x, labels = torch.randn(batch, widths[0], device=device), torch.randint(_CLASSES, (batch,), device=device)
    data = [(x, labels)] * _BATCHES

    def stepper(kind: type[UCB], sigma: float, compiled: bool = False) -> Callable[[], list[Tensor]]:
        torch.manual_seed(0)
        model = bayesian_perceptron(kind, (*widths, _CLASSES), sigma).to(device)
        method = kind(model, model.pop(-1))
        method.begin_task(data)
        method.end_task()
        method.begin_task(data)
        optimizer, loss = method.optimizer(1e-5), _compiled(method.loss, device) if compiled else method.loss
        means = [mu for mu, _ in method.posteriors().values()]

        def step() -> list[Any]:
            optimizer.zero_grad()
            loss(x, labels).backward()
            method.step(optimizer)
            return [mu.grad for mu in means]

        return step

    def check() -> None:
        # The two draw other noise, so they are compared where sigma is too small to matter.
        assert_matches(stepper(UCB, 1e-12)(), stepper(PlainUCB, 1e-12)())

    sigma = BayesianRecipe.sigma
    baselines = {"eager": stepper(PlainUCB, sigma), "compiled": stepper(PlainUCB, sigma, compiled=True)}
    return Race(stepper(UCB, sigma), baselines, check).with_onednn("eager", device)


CASES = [
    Case(
        "bayesian",
        "1M weights, with backward",
        partial(sample_race, 1 << 20),
        quick=False,
    ),
    Case(
        "bayesian",
        "ucb step, 784-1200, batch 128",
        partial(ucb_race, (784, 1200), 128),
        quick=False,
    ),
    Case("bayesian", "16M weights, with backward", partial(sample_race, 16 << 20), device_type="cuda"),
    Case(
        "bayesian",
        "ucb step, 4096-4096, batch 128",
        partial(ucb_race, (4096, 4096), 128),
        device_type="cuda",
    ),
]
