"""Gates and supermasks."""

from functools import partial

import torch
from torch.nn.functional import linear

from .... import functional
from ....baselines import supermask as stock
from ....baselines.gates import hard_concrete
from ....nn import L0Linear, SupermaskLinear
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
            return Comparison(Call.of(layer, x), {"eager": baseline})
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
        return Comparison(Call.of(ours, x), {"eager": Call.of(theirs, x)})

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
