"""Top-k autoencoders and wide layers in plain PyTorch.

The autoencoders take `matmul`, so that they can be given the same dense product that our encoder uses.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

from ..ops.dense.libraries import library_linear

Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def stock_matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    return a @ b if bias is None else torch.addmm(bias, a, b)


def encoder_matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN copies a transposed left operand, so the smaller one is put there."""
    if a.is_cpu and not a.is_contiguous() and a.numel() > b.numel() and bias is None:
        return library_linear(b.T, a, None).T
    return library_linear(a, b.T, bias)


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor, matmul: Matmul) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.matmul = matmul
        return matmul(a, b, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        grad_a = ctx.matmul(grad, b.T, None) if ctx.needs_input_grad[0] else None
        return grad_a, ctx.matmul(a.T, grad, None), grad.sum(0), None


class _TopKEncoder(torch.autograd.Function):
    """A dense product and `topk`, whose backward reads and writes only the winners' rows."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, k: int, matmul: Matmul
    ) -> tuple[Tensor, Tensor]:
        values, indices = matmul(x, weight.T, bias).topk(k, sorted=False)
        ctx.save_for_backward(x, weight, indices)
        return values, indices

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, indices = ctx.saved_tensors
        units, order = indices.flatten().sort()
        starts = torch.searchsorted(units, torch.arange(len(weight), device=units.device))
        samples, factors = order // indices.shape[1], grad.flatten()[order]
        grad_weight = embedding_bag(samples, x, starts, mode="sum", per_sample_weights=factors)
        grad_bias = grad.new_zeros(len(weight), dtype=torch.float32).index_add_(0, units, factors.float())
        return decode(grad, indices, weight), grad_weight, grad_bias.to(grad.dtype), None, None


def decode(values: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    return embedding_bag(indices, weight, mode="sum", per_sample_weights=values)


def dense_autoencoder(
    x: Tensor,
    encoding: Tensor,
    encoding_bias: Tensor,
    decoding: Tensor,
    decoding_bias: Tensor,
    k: int,
    matmul: Matmul,
) -> Tensor:
    scores = _Dense.apply(x, encoding.T, encoding_bias, matmul)
    values, indices = scores.topk(k, sorted=False)
    return _Dense.apply(
        torch.zeros_like(scores).scatter_(1, indices, values), decoding, decoding_bias, matmul
    )


def dense_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight + bias`, with our encoder's dense product forward and backward."""
    return _Dense.apply(x, weight, bias, encoder_matmul)


def batch_topk(scores: Tensor, k: int) -> Tensor:
    """NumPy's partition finds the cut-off several times sooner than `topk` or `kthvalue` does."""
    flat = scores.detach().flatten()
    place = len(flat) - k * len(scores)
    cut = float(np.partition(flat.numpy(), place)[place]) if flat.is_cpu else flat.kthvalue(place + 1).values
    return scores.where((scores >= cut) & (scores > 0), 0)


class _JumpReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, threshold: Tensor, bandwidth: float) -> tuple[Tensor, Tensor]:
        fires = scores > threshold
        ctx.save_for_backward(fires, (scores - threshold).abs_() < bandwidth / 2, threshold)
        ctx.bandwidth = bandwidth
        return scores * fires, fires.sum(1, dtype=scores.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_l0: Tensor) -> tuple[Tensor | None, ...]:
        fires, near, threshold = ctx.saved_tensors
        through = torch.addcmul(grad_l0[:, None], grad, threshold).mul_(near).sum(0)
        return grad * fires, through / -ctx.bandwidth, None


def jump_relu(scores: Tensor, threshold: Tensor, bandwidth: float) -> tuple[Tensor, Tensor]:
    """The activations and each row's number of them, with straight-through gradients for the threshold."""
    return _JumpReLU.apply(scores, threshold, bandwidth)


def sparse_autoencoder(
    x: Tensor,
    encoding: Tensor,
    encoding_bias: Tensor,
    decoding: Tensor,
    decoding_bias: Tensor,
    k: int,
    matmul: Matmul,
) -> Tensor:
    values, indices = _TopKEncoder.apply(x, encoding, encoding_bias, k, matmul)
    if values.is_cuda and values.dtype is torch.bfloat16:  # `embedding_bag` has no such backward there
        return decode(values.float(), indices, decoding.float()).to(values.dtype) + decoding_bias
    return decode(values, indices, decoding) + decoding_bias


def stored_wide(values: Tensor, indices: Tensor, targets: Tensor, weights: Tensor, width: int) -> Tensor:
    """A wide layer that stores int32 `targets` and `weights`, `(in, fan_out)`."""
    units, shape = indices.flatten(), (len(values), -1)
    terms = embedding(units, weights, sparse=True) * values.reshape(-1, 1)
    reached = targets.index_select(0, units).view(shape).long()
    return values.new_zeros(len(values), width).scatter_add_(1, reached, terms.view(shape))


def stored_wide_in_chunks(
    values: Tensor, indices: Tensor, targets: Tensor, weights: Tensor, width: int
) -> Tensor:
    """The same, for inference, on so few winners at a time that the temporaries stay in a CPU's cache."""
    out, step = values.new_zeros(len(values), width), max((1 << 19) // (len(values) * targets.shape[1]), 1)
    for own, units in zip(values.split(step, 1), indices.split(step, 1), strict=True):
        terms = embedding(units, weights).mul_(own[..., None])
        out.scatter_add_(1, embedding(units, targets).flatten(1).long(), terms.flatten(1))
    return out
