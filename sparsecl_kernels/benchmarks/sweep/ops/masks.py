"""Gates, supermasks and regrowth."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from .... import functional
from ....baselines import supermask as stock
from ....baselines.gates import hard_concrete
from ....baselines.onednn import linear_on_onednn
from ....formats.pattern import Pattern
from ....nn import L0Linear, SupermaskLinear
from ...cases.regrowth import dense_topk_gradient
from ...cases.supermask import random_masks
from ..comparison import Call, Comparison
from ..draw import Draw, Drawn
from .products import dense_baselines


def gates(draw: Draw) -> Drawn:
    batch, inputs, outputs = draw.product(passes=4)

    def build() -> Comparison:
        if draw.way == "layer":
            layer, x = L0Linear(inputs, outputs, gates="weight", **draw.like), draw.normal(batch, inputs)
            log_alpha, weight, bias = layer.log_alpha, layer.weight, layer.bias
            baseline = Call.of(lambda x: linear(x, hard_concrete(log_alpha, weight), bias), x, layer)
            return Comparison(Call.of(layer, x), {"eager": baseline}).with_onednn()
        both = draw.normal(outputs, inputs), draw.normal(outputs, inputs)
        ours = partial(functional.hard_concrete, seed=draw.noise_seed)
        return Comparison(Call(ours, both, both), {"eager": Call(hard_concrete, both, both)})

    return Drawn(f"{inputs}->{outputs}" + f", batch {batch}" * (draw.way == "layer"), build)


def supermask(draw: Draw) -> Drawn:
    batch, inputs, outputs = draw.product(passes=4)
    density = draw.density() if draw.chance(0.4) else None
    if density is not None and round(density * inputs * outputs) < 1:
        density = None

    def build() -> Comparison:
        ours = SupermaskLinear(inputs, outputs, density=density, **draw.like)
        if draw.way == "function":
            both = ours.weight_orig, ours.scores
            mine, plain = (
                Call(partial(way, density=density), both, both[1:])
                for way in (functional.supermask, stock.supermask)
            )
            return Comparison(mine, {"eager": plain})
        theirs, x = stock.SupermaskLinear(ours.weight_orig, density=density), draw.normal(batch, inputs)
        theirs.scores = ours.scores
        return Comparison(Call.of(ours, x), {"eager": Call.of(theirs, x)}).with_onednn()

    sizes = f"{inputs}->{outputs}" + f", batch {batch}" * (draw.way != "function")
    return Drawn(f"{sizes}, " + ("threshold" if density is None else f"density {density}"), build)


def frozen_supermask(draw: Draw) -> Drawn:
    batch, inputs, outputs = draw.product()

    def build() -> Comparison:
        layer, x = SupermaskLinear(inputs, outputs, **draw.like).freeze(), draw.normal(batch, inputs)
        arguments = layer.mask, layer._negative(), layer._scale
        ours = Call.of(draw.call(layer, lambda x: functional.supermask_linear(x, *arguments)), x)
        baselines = dense_baselines(draw, layer.to_dense().requires_grad_(False), x)
        return Comparison(
            ours, {name: Call(baseline.forward, [x], [x]) for name, baseline in baselines.items()}
        )

    return Drawn(f"{inputs}->{outputs}, batch {batch}", build)


def superpose(draw: Draw) -> Drawn:
    draw.way = draw.way.replace("layer", "function")
    while True:
        tasks, shape = draw.count(1, 2500), (draw.width(), draw.width())
        if draw.fits(0, (tasks + 2) * shape[0] * shape[1]):
            break

    def build() -> Comparison:
        stack, floats = random_masks(tasks, shape, draw.device)
        weight, alpha = torch.randn(shape, **draw.like), draw.normal(tasks)
        baseline = Call(stock.superpose, (weight, floats.to(draw.dtype), alpha), [alpha])
        return Comparison(
            Call(functional.superpose, (weight, stack, alpha), [alpha]), {"float matrix": baseline}
        )

    return Drawn(f"{tasks} x {shape[0]}x{shape[1]}", build)


def multitask(draw: Draw) -> Drawn:
    draw.way = "function"
    while True:
        (batch, inputs, outputs), count = draw.product(), draw.count(1, 64)
        if draw.fits(0, min(count, batch) * inputs * outputs / 4):
            count = min(count, batch)
            break

    def build() -> Comparison:
        stack, floats = random_masks(count, (outputs, inputs), draw.device)
        x, weight = draw.normal(batch, inputs), torch.randn(outputs, inputs, **draw.like)
        tasks, masks = (
            torch.arange(batch, device=draw.device) % count,
            floats.to(weight).view(-1, *weight.shape),
        )

        def by_task(x: Tensor) -> Tensor:
            return torch.cat(
                [linear_on_onednn(x[task::count], weight * mask, None) for task, mask in enumerate(masks)]
            )

        return Comparison(
            Call(functional.multitask_linear, (x, weight, stack, tasks), [x]),
            {"eager": Call(by_task, [x], [x])},
        )

    return Drawn(f"{inputs}->{outputs}, batch {batch} of {count} tasks", build)


def topk_gradient(draw: Draw) -> Drawn:
    draw.way, draw.backward = "function", False
    (batch, inputs, outputs), density = draw.product(), draw.density() / 2

    def build() -> Comparison:
        # Sums of small whole numbers are exact, so rounding decides no tie.
        x, grad = (torch.randint(-30, 31, (batch, width), **draw.like) for width in (inputs, outputs))
        pattern = Pattern.from_mask(draw.mask((outputs, inputs), density))
        k = round(0.3 * pattern.nnz)
        dense = Call(dense_topk_gradient, (x, grad, pattern.positions(), k))
        return Comparison(Call(functional.topk_gradient, (x, grad, pattern, k)), {"dense": dense})

    return Drawn(f"{inputs}->{outputs}, batch {batch}, density {density}", build)
