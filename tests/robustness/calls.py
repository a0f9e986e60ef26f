"""A good call of each public function, container and layer, and its answer in plain PyTorch.

Arguments that an entry leaves out are spoiled too, starting from their defaults.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import scipy.sparse
import torch
from torch import nn
from torch.nn.functional import conv2d, linear

import sparsecl_kernels as sk
from sparsecl_kernels import BitMask, MaskStack, Pattern, RaggedWinners, Winners
from sparsecl_kernels import functional as F
from sparsecl_kernels.ops.wide.wiring import Wiring, synapses

from ..support import on_reference


class Call(NamedTuple):
    """`answer` gets all arguments, dense and in float64. It must equal `then` of the result."""

    function: Callable[..., Any]
    arguments: dict[str, Any]
    answer: Callable[..., Any] | None = None
    then: Callable[[Any], Any] = lambda result: result


def call(function, answer=None, then=lambda result: result, /, **arguments):
    return Call(function, arguments, answer, then)


def numbers(*shape):
    """Distinct, and exact in every dtype."""
    count = math.prod(shape)
    return (torch.randperm(count) - count // 2).view(shape) / 2 ** count.bit_length()


def flags(*shape):
    return torch.rand(shape) < 0.5


def half_full(rows, columns):
    return Pattern.from_mask(numbers(rows, columns) < 0)


def winners():
    return Winners(numbers(3, 2), torch.tensor([[0, 5], [1, 2], [4, 3]]), 6)


def ragged():
    return RaggedWinners(numbers(4), torch.tensor([0, 5, 1, 4]), torch.tensor([3, 0, 1]), 6)


def scattered(values, mask):
    assert values.shape == (mask.sum(),)
    return values.new_zeros(mask.shape).masked_scatter(mask, values)


def sparse_linear(x, values, pattern, bias, activation, residual):
    out = linear(x, scattered(values, pattern), bias)
    out = out if residual is None else out + residual
    return out if activation is None else getattr(nn.functional, activation)(out)


def masked(weight, mask):
    assert weight.shape == mask.shape
    return weight * mask


def largest(scores, k, dim=-1):
    assert 0 <= k <= scores.shape[dim]
    return scores.argsort(dim=dim, descending=True, stable=True).argsort(dim) < k


def k_winners(x, k, dim=-1, boost=None, **_):
    return masked(x, largest(x if boost is None else x * boost, k, dim))


def largest_of_all(scores, k, **_):
    if isinstance(scores, list):
        chosen = largest(torch.cat([torch.empty(0), *(each.flatten() for each in scores)]), k)
        parts = chosen.split([each.numel() for each in scores]) if scores else []
        return [part.view(each.shape) for part, each in zip(parts, scores, strict=True)]
    return largest(scores.flatten(), k).view(scores.shape)


def convolution(x, weight, bias, stride, padding, dilation, groups, **_):
    return conv2d(x, weight, bias, stride, padding, dilation, groups)


def sparse_convolution(x, values, pattern, kernel_size, **rest):
    kernel = (kernel_size, kernel_size) if isinstance(kernel_size, int) else (kernel_size[0], kernel_size[-1])
    return convolution(x, scattered(values, pattern).view(len(pattern), -1, *kernel), **rest)


def gates(log_alpha, weight, limits, **_):
    gate = (log_alpha.sigmoid() * (limits[1] - limits[0]) + limits[0]).clamp(0, 1)
    return gate if weight is None else gate * weight


def open_gates(log_alpha, temperature, limits, dtype):
    assert dtype is None or dtype.is_floating_point
    return (log_alpha - temperature * math.log(-limits[0] / limits[1])).sigmoid().sum()


def supermask(weight, scores, density, threshold):
    if density is None:
        return masked(weight, scores >= (threshold or 0))
    return masked(weight, largest_of_all(scores, round(density * scores.numel())))


def wide(winners, out_features, fan_out, seed, weight, mask, **_):
    units = winners.shape[-1]
    wiring = Wiring(units, out_features, fan_out, 0, fan_out)
    targets = synapses(torch.arange(units), torch.as_tensor(seed), wiring)[0]
    return winners @ winners.new_zeros(units, out_features).scatter(1, targets, masked(weight, mask))


def above(x, threshold, **_):
    return masked(x, ~(x <= threshold))


def top_of_batch(x, weight, k, bias):
    out = linear(x, weight, bias)
    return above(k_winners(out.flatten(), k * math.prod(out.shape[:-1])).view_as(out), 0)


def top_units(x, weight, k, bias, dead, dead_k, **_):
    out = linear(x, weight, bias)
    return k_winners(out, k), masked(out, largest(out.where(dead, -math.inf), dead_k) & dead)


def largest_gradients(x, grad_output, pattern, k):
    gradient = torch.einsum("...o,...i->...oi", grad_output, x).sum_to_size(pattern.shape)
    return largest_of_all(gradient.abs().masked_fill(pattern, -1), k).nonzero().T


FUNCTIONS = {
    "sparse_linear": lambda: call(
        F.sparse_linear,
        sparse_linear,
        x=numbers(3, 6),
        values=numbers(12),
        pattern=half_full(4, 6),
        bias=numbers(4),
    ),
    "masked_linear": lambda: call(
        F.masked_linear,
        lambda x, weight, mask, bias, **_: linear(x, masked(weight, mask), bias),
        x=numbers(3, 6),
        weight=numbers(4, 6),
        mask=BitMask.from_bool(flags(4, 6)),
        bias=numbers(4),
    ),
    "sparse_conv2d": lambda: call(
        F.sparse_conv2d,
        sparse_convolution,
        x=numbers(2, 2, 5, 6),
        values=numbers(24),
        pattern=half_full(4, 12),
        kernel_size=(2, 3),
        bias=numbers(4),
    ),
    "masked_conv2d": lambda: call(
        F.masked_conv2d,
        lambda x, weight, mask, **rest: convolution(x, masked(weight, mask), **rest),
        x=numbers(2, 2, 5, 6),
        weight=numbers(4, 2, 2, 3),
        mask=BitMask.from_bool(flags(4, 2, 2, 3)),
        bias=numbers(4),
    ),
    "k_winners": lambda: call(F.k_winners, k_winners, x=numbers(3, 6), k=2, boost=numbers(6) + 1),
    "select_winners": lambda: call(F.select_winners, k_winners, x=numbers(3, 6), k=2, boost=numbers(6) + 1),
    "topk_mask": lambda: call(F.topk_mask, largest_of_all, scores=numbers(3, 6), k=5),
    "topk_mask-list": lambda: call(F.topk_mask, largest_of_all, scores=[numbers(3, 6), numbers(7)], k=5),
    "topk_linear": lambda: call(
        F.topk_linear,
        top_units,
        x=numbers(3, 6),
        weight=numbers(5, 6),
        k=2,
        bias=numbers(5),
        dead=flags(5),
        dead_k=2,
    ),
    "batch_topk_linear": lambda: call(
        F.batch_topk_linear, top_of_batch, x=numbers(3, 6), weight=numbers(5, 6), k=2, bias=numbers(5)
    ),
    "threshold_linear": lambda: call(
        F.threshold_linear,
        lambda x, weight, threshold, bias: above(linear(x, weight, bias), threshold),
        x=numbers(3, 6),
        weight=numbers(5, 6),
        threshold=numbers(5),
        bias=numbers(5),
    ),
    "threshold_winners": lambda: call(F.threshold_winners, above, x=numbers(3, 6), threshold=numbers(6)),
    "winners_linear": lambda: call(
        F.winners_linear,
        lambda winners, weight, bias, **_: linear(winners, weight.T, bias),
        winners=winners(),
        weight=numbers(6, 4),
        bias=numbers(4),
    ),
    "hard_concrete": lambda: call(
        F.hard_concrete, gates, log_alpha=numbers(3, 6), weight=numbers(3, 6), training=False
    ),
    "hard_concrete-sampled": lambda: call(F.hard_concrete, log_alpha=numbers(3, 6), seed=3),
    "gaussian_sample": lambda: call(F.gaussian_sample, mu=numbers(3, 6), rho=numbers(3, 6), seed=3),
    "expected_l0": lambda: call(F.expected_l0, open_gates, log_alpha=numbers(3, 6)),
    "supermask": lambda: call(
        F.supermask, supermask, weight=numbers(3, 6), scores=numbers(3, 6), threshold=0.25
    ),
    "supermask-density": lambda: call(
        F.supermask, supermask, weight=numbers(3, 6), scores=numbers(3, 6), density=0.5
    ),
    "superpose": lambda: call(
        F.superpose,
        lambda weight, masks, alpha: masked(weight, torch.einsum("t,t...", alpha, masks.double())),
        weight=numbers(4, 6),
        masks=MaskStack.from_bool(flags(3, 4, 6)),
        alpha=numbers(3),
    ),
    "masked_sums": lambda: call(
        F.masked_sums,
        lambda weight, grad, masks: torch.einsum("ij,ij,tij->t", weight, grad, masks.double()),
        weight=numbers(4, 6),
        grad=numbers(4, 6),
        masks=MaskStack.from_bool(flags(3, 4, 6)),
    ),
    "supermask_linear": lambda: call(
        F.supermask_linear,
        lambda x, mask, negative, scale: linear(x, masked(1 - 2 * negative.double(), mask) * scale),
        x=numbers(3, 6),
        mask=BitMask.from_bool(flags(4, 6)),
        negative=BitMask.from_bool(flags(4, 6)),
        scale=0.5,
    ),
    "stacked_linear": lambda: call(
        F.stacked_linear,
        lambda x, weight, masks: torch.einsum("bi,oi,toi->bot", x, weight, masks.double()),
        x=numbers(2, 6),
        weight=numbers(4, 6),
        masks=MaskStack.from_bool(flags(3, 4, 6)),
    ),
    "multitask_linear": lambda: call(
        F.multitask_linear,
        lambda x, weight, masks, tasks, bias: (
            torch.einsum("b...i,oi,boi->b...o", x, weight, masks[tasks].double())
            + (0 if bias is None else bias)
        ),
        x=numbers(2, 6),
        weight=numbers(4, 6),
        masks=MaskStack.from_bool(flags(3, 4, 6)),
        tasks=torch.tensor([2, 0]),
        bias=numbers(4),
    ),
    "topk_gradient": lambda: call(
        F.topk_gradient,
        largest_gradients,
        x=numbers(3, 6),
        grad_output=numbers(3, 4),
        pattern=half_full(4, 6),
        k=3,
    ),
    "random_absent": lambda: call(F.random_absent, pattern=half_full(4, 6), k=3),
    "wide_linear": lambda: call(
        F.wide_linear,
        wide,
        winners=winners(),
        out_features=9,
        fan_out=4,
        seed=5,
        weight=numbers(6, 4),
        mask=BitMask.from_bool(flags(6, 4)),
    ),
}


def csr(crow, col, shape, **_):
    matrix = torch.sparse_csr_tensor(
        crow.long().contiguous(), col.long().contiguous(), torch.ones(len(col)), shape, check_invariants=True
    )
    return matrix.to_dense().bool()


def appending():
    stack = MaskStack.from_bool(flags(2, 4, 6))
    return call(stack.append, lambda mask: mask, lambda _: stack[2], mask=BitMask.from_bool(flags(4, 6)))


def indexing(index):
    masks = flags(3, 4, 6)
    return call(MaskStack.from_bool(masks).__getitem__, lambda index: masks[index], index=index)


CONTAINERS = {
    "BitMask.from_bool": lambda: call(BitMask.from_bool, lambda mask: mask, mask=flags(5, 7)),
    "MaskStack.from_bool": lambda: call(MaskStack.from_bool, lambda masks: masks, masks=flags(3, 5, 7)),
    "MaskStack.empty": lambda: call(MaskStack.empty, lambda shape, **_: flags(0, *shape), shape=(5, 7)),
    "MaskStack.append": appending,
    "MaskStack.__getitem__": lambda: indexing(1),
    "MaskStack.__getitem__-list": lambda: indexing([2, 0]),
    "Pattern.from_mask": lambda: call(
        Pattern.from_mask, lambda mask, **_: mask, mask=flags(4, 1).repeat(1, 6), block=(1, 2)
    ),
    "Pattern.from_csr": lambda: call(
        Pattern.from_csr,
        csr,
        crow=torch.tensor([0, 2, 2, 5]),
        col=torch.tensor([1, 4, 0, 2, 3]),
        shape=(3, 6),
    ),
    "RaggedWinners": lambda: call(
        RaggedWinners,
        lambda values, indices, lengths, width: (
            values.new_zeros(lengths.numel(), width)
            .index_put((torch.repeat_interleave(lengths.flatten()), indices), values, accumulate=True)
            .view(*lengths.shape, width)
        ),
        **vars(ragged()),
    ),
    "RaggedWinners.from_dense": lambda: call(
        RaggedWinners.from_dense, lambda dense: dense, dense=rows().relu()
    ),
    "Winners.from_dense": lambda: call(Winners.from_dense, lambda dense: dense, dense=rows().relu()),
    "Winners": lambda: call(
        Winners,
        lambda values, indices, width: values.new_zeros(*values.shape[:-1], width).scatter_add(
            -1, indices, values
        ),
        values=numbers(3, 2),
        indices=winners().indices,
        width=6,
    ),
}


def rows():
    return numbers(3, 6)


def images():
    return numbers(2, 2, 5, 6)


_LINEAR = {"in_features": 6, "out_features": 4}
_CONVOLUTION = {"in_channels": 2, "out_channels": 4, "kernel_size": (2, 3)}

# A layer's arguments, and what makes its input.
LAYERS = {
    "SparseLinear": (_LINEAR | {"density": 0.5, "block": (2, 2)}, rows),
    "MaskedLinear": (_LINEAR, rows),
    "SparseConv2d": (_CONVOLUTION | {"density": 0.5}, images),
    "SparseConv1d": (_CONVOLUTION | {"kernel_size": 3, "density": 0.5}, lambda: images()[:, :, 0]),
    "MaskedConv1d": (_CONVOLUTION | {"kernel_size": 3, "padding_mode": "reflect"}, lambda: images()[:, :, 0]),
    "MaskedConv2d": (_CONVOLUTION | {"padding": 1, "padding_mode": "reflect"}, images),
    "KWinners": ({"n": 6, "percent_on": 0.3}, rows),
    "KWinners2d": ({"channels": 2}, images),
    "L0Linear": (_LINEAR, rows),
    "BayesianConv2d": (_CONVOLUTION, images),
    "L0Conv2d": (_CONVOLUTION, images),
    "SupermaskLinear": (_LINEAR | {"density": 0.5, "seed": 3}, rows),
    "SupermaskConv2d": (_CONVOLUTION | {"threshold": 0.0}, images),
    "TopKLinear": (_LINEAR | {"k": 2}, rows),
    "BatchTopKLinear": (_LINEAR | {"k": 2}, rows),
    "JumpReLULinear": (_LINEAR, rows),
    "BayesianLinear": (_LINEAR, rows),
    "WinnersLinear": (_LINEAR, winners),
    "WideLinear": (_LINEAR | {"fan_out": 3, "seed": 3, "trainable": True}, winners),
}


def built(name):
    return getattr(sk.nn, name)(**LAYERS[name][0]).eval()


def plainly(layer, x):
    """What the layer's dense equal gives or, if it has none, the reference back end."""
    if hasattr(layer, "to_dense"):
        return layer.to_dense().double()(x.to_dense().double())
    return on_reference(layer, x)


def building(name):
    arguments, make_input = LAYERS[name]

    def run(layer):
        x = make_input()
        out = layer.eval()(x).to_dense().double()
        torch.testing.assert_close(out, plainly(layer, x).to_dense().double(), rtol=1e-4, atol=1e-5)

    return Call(getattr(sk.nn, name), arguments, then=run)


def running(name):
    layer, x = built(name), LAYERS[name][1]()
    key = layer.forward.__code__.co_varnames[1]
    answer = (lambda **given: plainly(layer, given[key])) if hasattr(layer, "to_dense") else None
    return Call(layer.forward, {key: x}, answer)


def dendritic(**arguments):
    return call(sk.nn.DendriticLinear, None, lambda layer: layer(rows(), numbers(5)), **arguments)


def in_context(method, **arguments):
    layer = sk.nn.DendriticLinear(6, 4, segments=2, context_features=5)
    return call(getattr(layer, method), context=numbers(3, 5), **arguments)


def converting(name, key):
    dense = nn.Conv2d(2, 4, (2, 3)) if "Conv" in name else nn.Linear(6, 4)
    dense = nn.Conv1d(2, 4, 3) if "1d" in name else dense
    if name.startswith(("L0", "Bayesian")):
        return call(getattr(sk.nn, name).from_dense, layer=dense)
    if "Supermask" in name:
        return call(getattr(sk.nn, name).from_dense, layer=dense, density=0.5)
    return Call(
        getattr(sk.nn, name).from_dense,
        {key: dense, "mask": flags(*dense.weight.shape)},
        lambda mask, **_: dense.weight * (1 if mask is None else mask.reshape(dense.weight.shape)),
        lambda layer: layer.to_dense().weight,
    )


def masking(name):
    layer = built(name)
    return call(layer.set_mask, lambda mask: mask, lambda _: layer.mask, mask=flags(*layer.mask.shape))


def rewiring(name):
    layer = getattr(sk.nn, name)(**LAYERS[name][0] | {"block": None})
    before = layer.pattern.to_mask()

    def answer(keep, grow, **_):
        mask = before.clone() if keep is None else scattered(keep, before)
        return mask if grow is None else mask.index_put(tuple(grow.long()), torch.tensor(True))

    keep, grow = flags(layer.pattern.nnz), (~before).nonzero()[:3].T
    return call(layer.rewire_, answer, lambda _: layer.pattern, keep=keep, grow=grow)


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4))


def saved(path=Path("model.safetensors")):
    sk.save(sk.sparsify_(mlp(), 0.5), path)
    return path


def _for_each(names, suffix, make):
    return {name + suffix: lambda name=name: make(name) for name in names}


CALLS = {
    **FUNCTIONS,
    **CONTAINERS,
    **_for_each(LAYERS, "", building),
    **_for_each(LAYERS, ".forward", running),
    "SparseLinear.from_sparse": lambda: call(
        sk.nn.SparseLinear.from_sparse,
        lambda matrix, **_: torch.tensor(matrix.toarray()),
        lambda layer: layer.to_dense().weight,
        matrix=scipy.sparse.csr_array(rows().relu().numpy()),
        bias=numbers(3),
    ),
    **_for_each(["SparseLinear"], ".from_dense", lambda name: converting(name, "linear")),
    **_for_each(["SparseConv1d", "SparseConv2d"], ".from_dense", lambda name: converting(name, "conv")),
    **_for_each(
        ["MaskedLinear", "MaskedConv1d", "MaskedConv2d", "SupermaskLinear", "SupermaskConv2d"],
        ".from_dense",
        lambda name: converting(name, "layer"),
    ),
    **_for_each(
        ["L0Linear", "L0Conv2d", "BayesianLinear", "BayesianConv2d"],
        ".from_dense",
        lambda name: converting(name, "layer"),
    ),
    **_for_each(["MaskedLinear", "MaskedConv1d", "MaskedConv2d", "WideLinear"], ".set_mask", masking),
    **_for_each(["SparseLinear", "SparseConv1d", "SparseConv2d"], ".rewire_", rewiring),
    **_for_each(
        ["SupermaskLinear", "SupermaskConv2d"],
        ".reset_scores",
        lambda name: call((layer := built(name)).reset_scores, shares=torch.rand(layer.weight_shape)),
    ),
    "DendriticLinear": lambda: dendritic(**_LINEAR, segments=2, context_features=5, k=2),
    "DendriticLinear.forward": lambda: in_context("forward", x=rows()),
    "DendriticLinear.forward-winners": lambda: in_context("forward", x=winners()),
    "DendriticLinear.responses": lambda: in_context("responses"),
    "JumpReLULinear.l0": lambda: call(
        sk.nn.JumpReLULinear(4, 6).l0, lambda winners: (winners != 0).sum(-1).double(), winners=ragged()
    ),
    "WideLinear.targets": lambda: call(built("WideLinear").targets, units=torch.tensor([[0, 5], [2, 2]])),
    "sparsify_": lambda: call(sk.sparsify_, model=mlp(), density=0.5),
    # What is in a batch is the model's to judge.
    "distill_": lambda: call(
        lambda model, teacher, lr: sk.distill_(model, teacher, [rows()], steps=0, lr=lr),
        model=mlp(),
        teacher=mlp(),
        lr=0.1,
    ),
    "compare": lambda: call(
        lambda model, reference: sk.compare(model, reference, [rows()]), model=mlp(), reference=mlp()
    ),
    "densify_": lambda: call(sk.densify_, model=sk.sparsify_(mlp(), 0.5)),
    "quantize_": lambda: call(sk.quantize_, model=sk.sparsify_(mlp(), 0.5)),
    "fuse": lambda: call(sk.fuse, model=mlp()),
    "save": lambda: call(sk.save, model=mlp(), path=Path("model.safetensors")),
    "load": lambda: call(sk.load, model=mlp(), path=saved()),
    "l0_penalty": lambda: call(sk.l0_penalty, model=built("L0Linear")),
    "with_divergence": lambda: call(
        lambda model: sk.with_divergence(model, rows()), model=built("BayesianLinear").train()
    ),
    "trace_routes": lambda: call(lambda: sk.trace_routes()(lambda: None)()),
    "use_backend": lambda: call(lambda name: sk.use_backend(name)(lambda: None)(), name="cpp"),
}
