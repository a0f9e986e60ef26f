"""Samples of Gaussian weights, with their divergence from a scale-mixture prior."""

import math
from typing import Any

import torch
from torch import Tensor

from ...runtime.checks import check_device, check_floating, check_real
from ...runtime.op import Op, new_like
from ...runtime.philox import seed_for
from ...runtime.precision import widened, working_dtype
from . import reference

Prior = tuple[float, float, float]  # the first component's share, its deviation, and the second's deviation
PRIOR: Prior = (0.25, 1.0, math.exp(-6))

_SMALLEST_DEVIATION, _LARGEST_DEVIATION = 1e-15, 1e15  # their inverse squares stay well inside float32
_EXACT_RHO = 64  # its softplus is 64, even in float64


def gaussian_sample(
    mu: Tensor, rho: Tensor, *, prior: Prior = PRIOR, seed: int | None = None
) -> tuple[Tensor, Tensor]:
    """A sample `w = mu + softplus(rho) * noise`, and the scalar `log q(w) - log p(w)`, in float32 at least.

    `mu`, `rho` and w have one shape. q is the Gaussian that w was drawn from. With
    `(share, first, second) = prior`, p is `share * N(0, first^2) + (1 - share) * N(0, second^2)` in each
    element. The noise follows `torch.manual_seed`; an explicit `seed` gives the same noise on every device.

    >>> w, divergence = sk.functional.gaussian_sample(torch.zeros(4, 3), torch.full((4, 3), -5.0))
    >>> w.shape, divergence.shape
    (torch.Size([4, 3]), torch.Size([]))
    """
    check_floating("mu", mu)
    check_floating("rho", rho)
    check_device("rho", rho, "mu", mu)
    if rho.dtype is not mu.dtype:
        raise TypeError(f"rho must have mu's dtype, {mu.dtype}; got {rho.dtype}")
    if rho.shape != mu.shape:
        raise ValueError(f"rho must have mu's shape, {tuple(mu.shape)}; got {tuple(rho.shape)}")
    mixture = log_mixture(checked_prior(prior))
    return sample(mu, rho, seed_for(mu, seed), mixture)


def checked_prior(prior: Prior) -> Prior:
    if isinstance(prior, tuple | list) and len(prior) == 3:
        share, first, second = (check_real("each of prior", each) for each in prior)
        if 0 <= share <= 1 and all(
            _SMALLEST_DEVIATION <= each <= _LARGEST_DEVIATION for each in (first, second)
        ):
            return share, first, second
    raise ValueError(
        "prior must be (share, deviation, deviation), with a share between 0 and 1 and deviations between "
        f"{_SMALLEST_DEVIATION} and {_LARGEST_DEVIATION}; got {prior}"
    )


def log_mixture(prior: Prior) -> list[float]:
    """`offset, precision` of each component, whose log density is `offset - precision * w^2 / 2`.

    That leaves out `log(2 pi) / 2`, which cancels against the posterior's.
    """
    share, first, second = prior
    if share in (0, 1):  # two equal halves, which spares the kernels a logarithm of zero
        share, first, second = 0.5, first if share else second, first if share else second
    return [math.log(share / first), first**-2, math.log((1 - share) / second), second**-2]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:3])
    ctx.mixture = inputs[3]


def _backward(ctx: Any, grad: Tensor | None, grad_divergence: Tensor | None) -> tuple[Tensor | None, ...]:
    mu, rho, seed = ctx.saved_tensors
    if grad is None:
        grad = mu.new_zeros(()).expand(mu.shape)
    if ctx.mixture is None:
        grad_divergence = None
    if torch.is_grad_enabled():  # this gradient may be differentiated in turn
        zero = torch.zeros_like(mu, dtype=working_dtype(mu))
        noise = sample(zero, zero + _EXACT_RHO, seed, None)[0] / _EXACT_RHO
        grads = reference.gradients_from_noise(grad, grad_divergence, mu, rho, noise, ctx.mixture)
    else:
        grads = _sample_backward(grad, grad_divergence, mu, rho, seed, ctx.mixture)
    return *grads, None, None


# `mixture` is what `log_mixture` gives. Without it the divergence is not worked out, and is 0.
_ARGUMENTS = "Tensor mu, Tensor rho, Tensor seed, float[]? mixture"
sample: Op = Op(
    __name__,
    f"gaussian_sample({_ARGUMENTS}) -> (Tensor, Tensor)",
    lambda mu, *_: (new_like(mu), widened(mu.new_empty(()))),
    _save,
    _backward,
)
_sample_backward = Op(
    __name__,
    f"gaussian_sample_backward(Tensor grad, Tensor? grad_divergence, {_ARGUMENTS}) -> (Tensor, Tensor)",
    lambda grad, *_: (new_like(grad), new_like(grad)),
)
