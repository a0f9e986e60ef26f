"""Hard-concrete gates in Triton: one pass each way, on the CPU's noise."""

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
from ...runtime.op import contiguous, new_like, without_repeats

_COUNTERS = 512  # a program, each for four gates
_TILE = 2048
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _sigmoid_and_slope(logit: Tile) -> tuple[Tile, Tile]:
    """Of a logit in base 2. The odds stop short of infinity, where the slope would be NaN."""
    against = tl.exp2(tl.where(logit < -126.0, 126.0, -logit))
    chance = 1.0 / (1.0 + against)
    return chance, chance * against * chance


@kernel()
def _gates(
    log_alpha: Pointer,
    weight: Pointer,
    seed: Pointer,
    grad: Pointer,
    to_gated: Pointer,
    to_log_alpha: Pointer,
    count: Scalar,
    grad_stride: Scalar,
    sharpness: Scalar,
    low: Scalar,
    width: Scalar,
    COUNTERS: tl.constexpr,
) -> None:
    """`to_gated` gets the gate times `weight` or, in backward, times `grad`: the weight's gradient."""
    counter = span(program(), COUNTERS)
    if seed is not None:
        noise = random_words(tl.load(seed), counter)
    group, within = tl.arange(0, COUNTERS // NOISE_RUN)[:, None], tl.arange(0, NOISE_RUN)[None, :]
    for word in tl.static_range(4):
        at = program() * 4 * COUNTERS + (group * 4 + word) * NOISE_RUN + within
        inside = at < count
        logit = load_float(log_alpha + at, inside) * _LOG2_E
        if seed is not None:
            u = tl.reshape(to_uniform(noise[word]), at.shape)
            logit += tl.log2(u / (1.0 - u))
        chance, slope = _sigmoid_and_slope(logit * sharpness)
        gate = tl.clamp(chance * width + low, 0.0, 1.0, propagate_nan=tl.PropagateNan.ALL)
        factor = 1.0 if weight is None else load_float(weight + at, inside)
        if grad is not None:
            incoming = load_float(grad + at * grad_stride, inside)
            slope = tl.where(gate * (1.0 - gate) == 0, 0.0, slope * width * sharpness)
            tl.store(to_log_alpha + at, incoming * (slope * factor), inside)
            factor = incoming
        if to_gated is not None:
            tl.store(to_gated + at, gate * factor, inside)


@kernel()
def _open_chances(
    log_alpha: Pointer, grad: Pointer, out: Pointer, count: Scalar, shift: Scalar, TILE: tl.constexpr
) -> None:
    """Each tile's sum of P(gate > 0) or, given `grad`, the gradient of that sum."""
    at = span(program(), TILE)
    chance, slope = _sigmoid_and_slope((load_float(log_alpha + at, at < count) + shift) * _LOG2_E)
    if grad is None:
        tl.store(out + program(), tl.sum(tl.where(at < count, chance, 0.0)))
    else:
        tl.store(out + at, slope * tl.load(grad), at < count)


def _launch_gates(
    log_alpha: Tensor,
    weight: Tensor | None,
    seed: Tensor | None,
    distribution: tuple[float, float, float],
    to_gated: Tensor | None,
    grad: Tensor | None = None,
    to_log_alpha: Tensor | None = None,
) -> None:
    temperature, low, high = distribution
    count = log_alpha.numel()
    tensors = log_alpha.contiguous(), contiguous(weight), seed, grad, to_gated, to_log_alpha
    grad_stride = int(grad is None or grad.numel() == count)
    scalars = count, grad_stride, 1 / temperature, float(low), float(high - low)
    _gates(ceil_div(count, 4 * _COUNTERS), *tensors, *scalars, COUNTERS=_COUNTERS)


def hard_concrete(
    log_alpha: Tensor, weight: Tensor | None, seed: Tensor | None, temperature: float, low: float, high: float
) -> Tensor:
    out = new_like(log_alpha)
    _launch_gates(log_alpha, weight, seed, (temperature, low, high), out)
    return out


def hard_concrete_backward(
    grad: Tensor,
    log_alpha: Tensor,
    weight: Tensor | None,
    seed: Tensor | None,
    temperature: float,
    low: float,
    high: float,
    for_weight: bool,
) -> list[Tensor]:
    grads = [new_like(log_alpha) for _ in range(1 + for_weight)]
    to_weight = grads[1] if for_weight else None
    _launch_gates(
        log_alpha, weight, seed, (temperature, low, high), to_weight, without_repeats(grad), grads[0]
    )
    return grads


def expected_l0(log_alpha: Tensor, shift: float) -> Tensor:
    count = log_alpha.numel()
    sums = log_alpha.new_empty(ceil_div(count, _TILE), dtype=torch.float32)
    _open_chances(len(sums), log_alpha.contiguous(), None, sums, count, shift, TILE=_TILE)
    return sums.sum()


def expected_l0_backward(log_alpha: Tensor, grad: Tensor, shift: float) -> Tensor:
    count, out = log_alpha.numel(), new_like(log_alpha)
    tiles = ceil_div(count, _TILE)
    _open_chances(tiles, log_alpha.contiguous(), grad, out, count, shift, TILE=_TILE)
    return out
