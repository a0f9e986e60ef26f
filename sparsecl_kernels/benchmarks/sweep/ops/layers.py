"""Bayesian and dendritic layers."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from .... import functional
from ....baselines import bayesian as stock
from ....nn.bayesian import BayesianLinear, with_divergence
from ....nn.dendritic import DendriticLinear, gates_from
from ....ops.gaussian import PRIOR
from ..comparison import Call, Comparison
from ..draw import Draw, Drawn


def bayesian(draw: Draw) -> Drawn:
    batch, inputs, outputs = draw.product(passes=8)

    def build() -> Comparison:
        layer = BayesianLinear(inputs, outputs, **draw.like)
        if draw.way == "layer":
            theirs = stock.BayesianLinear(inputs, outputs, PRIOR, layer.rho_init).to(**draw.like)
            x = draw.normal(batch, inputs)
            baseline = Call.of(partial(stock.with_divergence, theirs), x, theirs)
            return Comparison(
                Call.of(partial(with_divergence, layer), x, layer), {"eager": baseline}
            ).with_onednn()
        both = layer.weight_mu, layer.weight_rho
        ours = Call(partial(functional.gaussian_sample, seed=draw.noise_seed), both, both)
        return Comparison(ours, {"eager": Call(partial(stock.gaussian_sample, prior=PRIOR), both, both)})

    return Drawn(f"{inputs}->{outputs}" + f", batch {batch}" * (draw.way == "layer"), build)


def dendritic(draw: Draw) -> Drawn:
    draw.way = draw.way.replace("function", "layer")
    density, segments, features = draw.density(), draw.count(1, 32), draw.count(4, 1024)
    batch, inputs, outputs = draw.product()
    while not draw.fits(0, 4 * outputs * segments * features):
        features = features // 2 + 1
        segments = segments // 2 or 1
    active = draw.k(inputs) if draw.chance(0.5) else None

    def build() -> Comparison:
        layer = DendriticLinear(
            inputs, outputs, density=density, segments=segments, context_features=features, **draw.like
        )
        context, x = torch.randn(features, **draw.like), draw.normal(batch, inputs)
        given = x if active is None else draw.winners(batch, active, inputs)

        def plain(x: Tensor, weight: Tensor) -> Tensor:
            responses = linear(context, layer.segments.flatten(0, 1)).view(outputs, segments)
            return linear(x, weight, layer.bias) * gates_from(responses)

        # The baseline's input and weight are dense already, and it leaves its gradient unmasked.
        both = [
            each.detach().contiguous().requires_grad_()
            for each in (given.to_dense(), layer.synapses.weight.T.clone())
        ]
        baseline = Call(plain, both, [*both, *layer.parameters(recurse=False)])
        ours = Call.of(lambda x: layer(x, context), given, layer)
        return Comparison(
            ours, {"dense": baseline}, answer=lambda: plain(given.to_dense(), layer.synapses.weight.T.clone())
        ).with_onednn()

    words = [
        f"{inputs}->{outputs}",
        f"batch {batch}",
        f"density {density}",
        f"{segments}x{features} segments",
    ]
    return Drawn(", ".join(words + [f"{active} active"] * (active is not None)), build)
