"""Gaussian weight samples in Triton: one pass each way, on the CPU's noise."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.gpu.launch import ceil_div, kernel
from ...runtime.gpu.primitives import (
    NOISE_RUN,
    Pointer,
    Scalar,
    Tile,
    load_float,
    program,
    random_words,
    span,
    to_uniform,
)
from ...runtime.op import new_like

_COUNTERS = 512  # a program, each for four weights
_NO_MIXTURE = [0.0] * 4
_PI = tl.constexpr(math.pi)
_LOWEST_RHO = tl.constexpr(-80.0)  # its exponential is a normal float32


@triton.jit
def _normal_pair(first: Tile, second: Tile) -> tuple[Tile, Tile]:
    """Box-Muller, by series in half the angle: `tl.sin` keeps a table for large angles in local memory."""
    radius = tl.sqrt(-2.0 * tl.log(to_uniform(first)))
    h = (to_uniform(second) - 0.5) * _PI
    q = h * h
    sine = h * (1 + q * (-1 / 6 + q * (1 / 120 + q * (-1 / 5040 + q * (1 / 362880 + q * (-1 / 39916800))))))
    tail = 1 / 40320 + q * (-1 / 3628800 + q * (1 / 479001600))
    cosine = 1 + q * (-1 / 2 + q * (1 / 24 + q * (-1 / 720 + q * tail)))
    return radius * (1.0 - 2.0 * sine * sine), 2.0 * radius * sine * cosine


@triton.jit
def _softplus_and_slope(rho: Tile) -> tuple[Tile, Tile]:
    """log(1 + e) is 2 atanh(e / (2 + e)), whose series loses nothing where e is small."""
    e = tl.exp(tl.where(tl.abs(rho) > -_LOWEST_RHO, _LOWEST_RHO, -tl.abs(rho)))
    s = e / (2.0 + e)
    q = s * s
    series = 2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9 + q * (2 / 11 + q * (2 / 13))))))
    return tl.where(rho > 0, rho, 0.0) + s * series, tl.where(rho > 0, 1.0, e) / (1.0 + e)


@kernel()
def _sample(
    mu: Pointer,
    rho: Pointer,
    seed: Pointer,
    grad: Pointer,
    grad_divergence: Pointer,
    out: Pointer,
    out_rho: Pointer,
    sums: Pointer,
    count: Scalar,
    first_offset: Scalar,
    first_precision: Scalar,
    second_offset: Scalar,
    second_precision: Scalar,
    COUNTERS: tl.constexpr,
) -> None:
    """`out` gets the sample and `sums` each program's divergence or, given `grad`, `out` is mu's gradient."""
    words = random_words(tl.load(seed), span(program(), COUNTERS))
    normals = _normal_pair(words[0], words[1]) + _normal_pair(words[2], words[3])
    group, within = tl.arange(0, COUNTERS // NOISE_RUN)[:, None], tl.arange(0, NOISE_RUN)[None, :]
    total = tl.zeros((COUNTERS // NOISE_RUN, NOISE_RUN), tl.float32)
    for word in tl.static_range(4):
        at = program() * 4 * COUNTERS + (group * 4 + word) * NOISE_RUN + within
        inside = at < count
        noise, raw = tl.reshape(normals[word], at.shape), load_float(rho + at, inside)
        sigma, slope = _softplus_and_slope(raw)
        weight = load_float(mu + at, inside) + sigma * noise
        half_square = 0.5 * weight * weight
        first = first_offset - first_precision * half_square
        second = second_offset - second_precision * half_square
        odds = tl.exp(-tl.abs(first - second))  # of the lesser component
        if grad is None:
            tl.store(out + at, weight, inside)
            if sums is not None:
                logs = tl.log(sigma * (1.0 + odds)) + tl.minimum(raw - _LOWEST_RHO, 0.0)
                total -= tl.where(inside, logs + 0.5 * noise * noise + tl.maximum(first, second), 0.0)
        else:
            to_mu, from_entropy = load_float(grad + at, inside), 0.0
            if grad_divergence is not None:
                scale = tl.load(grad_divergence)
                precision = tl.where(
                    first > second,
                    first_precision + odds * second_precision,
                    second_precision + odds * first_precision,
                )
                to_mu += scale * weight * precision / (1.0 + odds)
                from_entropy = scale * (slope / sigma)
            tl.store(out + at, to_mu, inside)
            tl.store(out_rho + at, to_mu * noise * slope - from_entropy, inside)
    if sums is not None:
        tl.store(sums + program(), tl.sum(total))


def _programs(mu: Tensor) -> int:
    return ceil_div(mu.numel(), 4 * _COUNTERS)


def _launch(mu: Tensor, rho: Tensor, mixture: list[float] | None, *tensors: Tensor | None) -> None:
    scalars = mu.numel(), *(mixture or _NO_MIXTURE)
    _sample(_programs(mu), mu.contiguous(), rho.contiguous(), *tensors, *scalars, COUNTERS=_COUNTERS)


def gaussian_sample(
    mu: Tensor, rho: Tensor, seed: Tensor, mixture: list[float] | None
) -> tuple[Tensor, Tensor]:
    out = new_like(mu)
    sums = None if mixture is None else mu.new_empty(_programs(mu), dtype=torch.float32)
    _launch(mu, rho, mixture, seed, None, None, out, None, sums)
    return out, mu.new_zeros((), dtype=torch.float32) if sums is None else sums.sum()


def gaussian_sample_backward(
    grad: Tensor,
    grad_divergence: Tensor | None,
    mu: Tensor,
    rho: Tensor,
    seed: Tensor,
    mixture: list[float] | None,
) -> tuple[Tensor, Tensor]:
    grads = new_like(mu), new_like(mu)
    _launch(mu, rho, mixture, seed, grad.contiguous(), grad_divergence, *grads, None)
    return grads
