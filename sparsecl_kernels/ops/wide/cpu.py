"""The wide ops on the C++ kernels, which take and give float32 but for weights and whole rows of outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.extension import kernels
from ...runtime.op import contiguous, new_like
from ...runtime.precision import in_dtype
from ..products import as_matrix
from ..selection import new_selection
from ..winners.cpu import batch_and_k
from . import chunked, new_outer, new_product
from .wiring import Wiring

Layer = tuple[Tensor | None, Tensor | None, Tensor, Sequence[int]]  # weight, mask, seed and wiring


def _floats(x: Tensor) -> Tensor:
    return in_dtype(x, torch.float32).contiguous()


def _testing_pays(indices: Tensor, at: Tensor, wiring: Sequence[int]) -> bool:
    """Whether to test each input against the outputs `at`, rather than follow all of its synapses.

    The costs are cycles: an output's set-up, a test and a hit, against a synapse and clearing a row.
    """
    sizes, (batch, k) = Wiring(*wiring), batch_and_k(indices)
    width = sizes.width
    testing = at.shape[-1] * (60 + k * (3 / kernels().lanes() + 30 * sizes.stripes / width))
    return batch * testing <= batch * k * 2 * sizes.stripes + width / 2


def _fusion_pays(batch: int, synapses: int, width: int, k: int) -> bool:
    """The fused kernel finds only positive winners, and gives each sample to one thread."""
    threads = torch.get_num_threads()
    cost = synapses + min(width // 16, 2 * synapses)
    fits = -(-batch // threads) * threads * cost <= batch * (synapses + width // 2)
    return fits and 0 < 16 * k <= min(width, 4 * synapses)


def _sampled(given: Tensor, indices: Tensor, at: Tensor, layer: Layer, backward: bool) -> Tensor:
    out = given.new_empty((indices if backward else at).shape, dtype=torch.float32)
    inputs = _floats(given), indices.contiguous(), at.contiguous(), *layer
    kernels().wide_sampled(*inputs, *batch_and_k(indices), at.shape[-1], backward, out)
    return in_dtype(out, given.dtype)


def wide_product(
    values: Tensor,
    indices: Tensor,
    at: Tensor | None,
    weight: Tensor | None,
    words: Tensor | None,
    seed: Tensor,
    wiring: Sequence[int],
    sparse_grad: bool,
) -> Tensor:
    layer = contiguous(weight), contiguous(words), seed, wiring
    if at is not None and _testing_pays(indices, at, wiring):
        return _sampled(values, indices, at, layer, False)
    if at is not None:
        return chunked.product_at(values, indices, at, *layer, sparse_grad)
    out = new_product(values, None, wiring)
    kernels().wide_product(_floats(values), indices.contiguous(), *layer, *batch_and_k(indices), out)
    return out


def wide_select(
    values: Tensor,
    indices: Tensor,
    k: int,
    weight: Tensor | None,
    words: Tensor | None,
    seed: Tensor,
    wiring: Sequence[int],
    sparse_grad: bool,
) -> tuple[Tensor, Tensor]:
    layer = contiguous(weight), contiguous(words), seed, wiring
    (batch, active), sizes = batch_and_k(indices), Wiring(*wiring)
    if not _fusion_pays(batch, active * sizes.stripes, sizes.width, k):
        return chunked.wide_select(values, indices, k, *layer, sparse_grad)
    outputs = new_selection(values, k)
    if short := kernels().wide_select(
        _floats(values), indices.contiguous(), *layer, batch, active, k, *outputs
    ):
        redone = chunked.wide_select(
            as_matrix(values)[short], as_matrix(indices)[short], k, *layer, sparse_grad
        )
        for output, rows in zip(outputs, redone, strict=True):
            as_matrix(output)[short] = rows
    return outputs


def wide_dots(
    a: Tensor,
    indices: Tensor,
    at: Tensor | None,
    weight: Tensor | None,
    words: Tensor | None,
    seed: Tensor,
    wiring: Sequence[int],
) -> Tensor:
    layer = contiguous(weight), contiguous(words), seed, wiring
    if at is not None and _testing_pays(indices, at, wiring):
        return _sampled(a, indices, at, layer, True)
    dots = a.new_empty(indices.shape, dtype=torch.float32)
    _follow(None, indices, at, a, layer, None, dots, None)
    return in_dtype(dots, a.dtype)


def wide_outer(
    values: Tensor,
    indices: Tensor,
    at: Tensor | None,
    a: Tensor,
    words: Tensor | None,
    seed: Tensor,
    wiring: Sequence[int],
    rows: Tensor | None,
) -> Tensor:
    floats, layer = _floats(values), (contiguous(words), seed, wiring)
    outer = new_outer(floats, wiring, rows)
    if at is not None and _testing_pays(indices, at, wiring):
        inputs = floats, indices.contiguous(), at.contiguous(), _floats(a), *layer, contiguous(rows)
        kernels().wide_sampled_outer(*inputs, *batch_and_k(indices), at.shape[-1], outer)
    else:
        _follow(floats, indices, at, a, (None, *layer), rows, None, outer)
    return in_dtype(outer, values.dtype)


def wide_gradients(
    values: Tensor,
    indices: Tensor,
    at: Tensor | None,
    a: Tensor,
    weight: Tensor,
    words: Tensor | None,
    seed: Tensor,
    wiring: Sequence[int],
    rows: Tensor | None,
    slots: Tensor,
) -> tuple[Tensor, Tensor]:
    layer = weight.contiguous(), contiguous(words), seed, wiring
    if at is not None and _testing_pays(indices, at, wiring):
        return _sampled(a, indices, at, layer, True), wide_outer(
            values, slots, at, a, words, seed, wiring, rows
        )
    floats = _floats(values)
    dots, outer = new_like(floats), new_outer(floats, wiring, rows)
    _follow(floats, slots, at, a, layer, rows, dots, outer)
    return in_dtype(dots, a.dtype), in_dtype(outer, values.dtype)


def _follow(
    values: Tensor | None,
    slots: Tensor,
    at: Tensor | None,
    a: Tensor,
    layer: Layer,
    rows: Tensor | None,
    dots: Tensor | None,
    outer: Tensor | None,
) -> None:
    """Fills either gradient, or both, along every synapse of the inputs."""
    inputs = values, slots.contiguous(), contiguous(at), a.contiguous(), *layer, contiguous(rows)
    kernels().wide_gradients(*inputs, *batch_and_k(slots), a.shape[-1], dots, outer)
