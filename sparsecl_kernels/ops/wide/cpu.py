"""The wide ops on the C++ kernels, which take and give float32 but for the weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.extension import kernels
from ...runtime.op import contiguous
from ..products import as_matrix
from ..selection import new_selection
from ..winners.cpu import batch_and_k
from . import chunked, new_outer, new_product
from .wiring import Wiring

# Following one synapse costs about as much as testing a unit against this many outputs, or clearing them.
_TESTS_PER_SYNAPSE = 6


def _floats(x: Tensor) -> Tensor:
    return x.float().contiguous()


def _testing_pays(indices: Tensor, at: Tensor, wiring: Sequence[int]) -> bool:
    """Whether to test each input against the outputs `at`, rather than follow all of its synapses."""
    sizes, k = Wiring(*wiring), indices.shape[-1]
    return k * at.shape[-1] <= k * sizes.stripes * _TESTS_PER_SYNAPSE + sizes.width


def _fusion_pays(batch: int, synapses: int, width: int, k: int) -> bool:
    """The fused kernel finds only positive winners, and gives each sample to one thread."""
    threads = torch.get_num_threads()
    cost = synapses + min(width // 16, 2 * synapses)
    fits = -(-batch // threads) * threads * cost <= batch * (synapses + width // 2)
    return fits and 0 < 16 * k <= min(width, 4 * synapses)


def _sampled(given: Tensor, indices: Tensor, at: Tensor, layer: Sequence[object], backward: bool) -> Tensor:
    out = given.new_empty((indices if backward else at).shape, dtype=torch.float32)
    ends = indices.contiguous(), at.contiguous()
    kernels().wide_sampled(_floats(given), *ends, *layer, *batch_and_k(indices), at.shape[-1], backward, out)
    return out.to(given.dtype)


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
    floats = _floats(values)
    out = new_product(floats, None, wiring)
    kernels().wide_product(floats, indices.contiguous(), *layer, *batch_and_k(indices), out)
    return out.to(values.dtype)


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
    if at is not None:
        return chunked.dots_at(a, indices, at, *layer)
    out = a.new_empty(indices.shape, dtype=torch.float32)
    kernels().wide_dots(_floats(a), indices.contiguous(), *layer, *batch_and_k(indices), out)
    return out.to(a.dtype)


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
    layer = contiguous(words), seed, wiring, contiguous(rows)
    inputs = _floats(values), indices.contiguous()
    out = new_outer(inputs[0], wiring, rows)
    if at is None:
        kernels().wide_outer(*inputs, _floats(a), *layer, *batch_and_k(indices), out)
    else:  # always by testing: chunks of the batch would each make a whole gradient
        sizes = *batch_and_k(indices), at.shape[-1]
        kernels().wide_sampled_outer(*inputs, at.contiguous(), _floats(a), *layer, *sizes, out)
    return out.to(values.dtype)
