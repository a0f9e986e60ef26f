"""Activations as `(strips, features, samples)`: one weight then meets a strip's samples in one wide load."""

import triton.language as tl
from torch import Tensor

from ....runtime.gpu.launch import ceil_div, kernel
from ....runtime.gpu.primitives import Pointer, Scalar, program, span

_TILE = 2048


@kernel("batch")
def _transpose(
    strips: Pointer,
    x: Pointer,
    batch: Scalar,
    features: Scalar,
    stored: Scalar,
    TO_STRIPS: tl.constexpr,
    SAMPLES: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    strip, tile = program() // tl.cdiv(stored, FEATURES), program() % tl.cdiv(stored, FEATURES)
    sample, feature = span(strip, SAMPLES)[None, :], span(tile, FEATURES)[:, None]
    in_strips = strips + (strip * stored + feature) * SAMPLES + tl.arange(0, SAMPLES)[None, :]
    in_x, real = x + sample * features + feature, (sample < batch) & (feature < features)
    if TO_STRIPS:
        tl.store(in_strips, tl.load(in_x, real, 0.0), feature < stored)
    else:
        tl.store(in_x, tl.load(in_strips, feature < stored), real)


def _launch(strips: Tensor, x: Tensor, to_strips: bool) -> None:
    count, stored, samples = strips.shape
    across = _TILE // samples
    settings = {"TO_STRIPS": to_strips, "SAMPLES": samples, "FEATURES": across}
    _transpose(count * ceil_div(stored, across), strips, x, *x.shape, stored, **settings)


def to_strips(x: Tensor, samples: int) -> Tensor:
    """From `(batch, features)`. Spare samples are zero, as is one more feature for padding to read."""
    strips = x.new_empty(ceil_div(x.shape[0], samples), x.shape[1] + 1, samples)
    _launch(strips, x.contiguous(), True)
    return strips


def from_strips(strips: Tensor, out: Tensor) -> None:
    _launch(strips, out, False)
