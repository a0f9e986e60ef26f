"""Selections, and the products that make or read `Winners`."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from .... import functional
from ....baselines import selection as plain
from ....baselines.winners import decode, stored_wide, stored_wide_in_chunks
from ....nn import KWinners, TopKLinear, WideLinear, WinnersLinear
from ...cases.wide import stored_synapses
from ..comparison import Call, Comparison
from ..draw import Draw, Drawn

_INPUTS = {
    "random": lambda x: x,
    "sorted": lambda x: x.sort().values,
    "constant": torch.ones_like,
    "relu-like": lambda x: (x - 0.5).relu(),
}
# In multiply-adds: what `topk` spends on an element, and `embedding_bag` on a term.
_TOPK_COST, _BAG_COST = 500, 12


def _rows(draw: Draw) -> tuple[int, int, str]:
    while True:
        batch, width = draw.batch(), draw.width()
        if draw.fits(0, batch * width * 4):
            return batch, width, draw.pick(list(_INPUTS), [3, 1, 1, 1])


def _scores(draw: Draw, kind: str, *shape: int) -> Tensor:
    return _INPUTS[kind](draw.normal(*shape).detach()).requires_grad_(draw.backward)


def _top(scores: Tensor, k: int) -> Tensor:
    return scores.topk(k, sorted=False).values


def k_winners(draw: Draw) -> Drawn:
    batch, width, kind = _rows(draw)
    k = draw.k(width)

    def build() -> Comparison:
        x = _scores(draw, kind, batch, width)
        if draw.way != "layer":
            ours, baseline = (
                Call.of(partial(way, k=k), x) for way in (functional.k_winners, plain.k_winners)
            )
            baselines = {"topk": baseline}
            if x.is_cpu and x.dtype is torch.float32 and kind == "random" and not draw.backward:
                baselines["NumPy"] = Call.of(lambda x: plain.partitioned_k_winners(x.detach(), k), x)
            return Comparison(ours, baselines, {"ReLU": Call.of(torch.relu, x)})
        layer = KWinners(width, k / width, 1, device=draw.device).train(draw.backward)
        theirs = plain.KWinners(width, k / width).to(draw.device).train(draw.backward)
        baselines, references = {"topk": Call.of(theirs, x)}, {"ReLU": Call.of(torch.nn.ReLU(), x)}
        return Comparison(Call.of(layer, x), baselines, references, layer.reset_parameters)

    return Drawn(f"{batch}x{width}, k={k}, {kind}", build)


def select_winners(draw: Draw) -> Drawn:
    draw.way = draw.way.replace("layer", "function")
    batch, width, kind = _rows(draw)
    k = draw.k(width)

    def build() -> Comparison:
        x = _scores(draw, kind, batch, width)
        return Comparison(
            Call.of(partial(functional.select_winners, k=k), x), {"topk": Call.of(partial(_top, k=k), x)}
        )

    return Drawn(f"{batch}x{width}, k={k}, {kind}", build)


def topk_mask(draw: Draw) -> Drawn:
    draw.way, draw.backward = draw.way.replace("layer", "function"), False
    rows, width, kind = _rows(draw)
    k = max(round(rows * width * draw.density()), 1)

    def build() -> Comparison:
        inputs = _scores(draw, kind, rows, width), k
        baselines = {"topk": Call(lambda scores, k: scores >= _top(scores.flatten(), k).min(), inputs)}
        if draw.device.type == "cpu" and kind == "random":  # it takes seconds on a GPU, or among many ties
            baselines["kthvalue"] = Call(plain.topk_mask, inputs)
            if draw.dtype is torch.float32:
                baselines["NumPy"] = Call(plain.partitioned_topk_mask, inputs)
        return Comparison(Call(functional.topk_mask, inputs), baselines)

    return Drawn(f"{rows}x{width}, k={k}, {kind}", build)


def topk_linear(draw: Draw) -> Drawn:
    while True:
        batch, inputs, outputs = draw.product()
        if draw.fits(batch * outputs * (inputs + _TOPK_COST), 0):
            break
    k = draw.k(outputs)

    def build() -> Comparison:
        layer, x = TopKLinear(inputs, outputs, k=k, **draw.like), draw.normal(batch, inputs)
        weight, bias = layer.weight, layer.bias
        ours = Call.of(draw.call(layer, lambda x: functional.topk_linear(x, weight, k, bias)), x, layer)
        baseline = Call.of(lambda x: _top(linear(x, weight, bias), k), x, layer)
        return Comparison(
            ours, {"dense and topk": baseline}, answer=lambda: linear(x, weight, bias)
        ).with_onednn()

    return Drawn(f"{inputs}->{outputs}, batch {batch}, k={k}", build)


def winners_linear(draw: Draw) -> Drawn:
    while True:
        batch, inputs, outputs = draw.product()
        k = draw.k(inputs)
        if draw.fits(batch * k * outputs * _BAG_COST, 0):
            break

    def build() -> Comparison:
        layer, winners = WinnersLinear(inputs, outputs, **draw.like), draw.winners(batch, k, inputs)
        weight, bias, indices = layer.weight, layer.bias, winners.indices
        assert bias is not None
        ours = Call.of(draw.call(layer, lambda x: functional.winners_linear(x, weight, bias)), winners, layer)

        def dense(values: Tensor) -> Tensor:
            return torch.addmm(bias, values.new_zeros(batch, inputs).scatter_(1, indices, values), weight)

        baselines = {"dense": Call.of(dense, winners.values, layer)}
        if not (draw.backward and weight.is_cuda and draw.dtype is torch.bfloat16):  # which it lacks
            baselines["embedding_bag"] = Call.of(
                lambda x: decode(x, indices, weight) + bias, winners.values, layer
            )
        return Comparison(ours, baselines, answer=partial(dense, winners.values)).with_onednn()

    return Drawn(f"{inputs}->{outputs}, batch {batch}, k={k}", build)


def threshold_winners(draw: Draw) -> Drawn:
    """A thresholded activation and the layer after it."""
    batch, inputs, outputs = draw.product()
    k = draw.k(inputs)

    def build() -> Comparison:
        layer, x = WinnersLinear(inputs, outputs, **draw.like), draw.normal(batch, inputs)
        threshold = float(x.detach()[0].kthvalue(max(inputs - k, 1)).values)
        weight, bias = layer.weight, layer.bias
        assert bias is not None
        ours = Call.of(lambda x: layer(functional.threshold_winners(x, threshold)), x, layer)
        baseline = Call.of(lambda x: torch.addmm(bias, torch.threshold(x, threshold, 0), weight), x, layer)
        return Comparison(ours, {"dense": baseline}).with_onednn()

    return Drawn(f"{inputs}->{outputs}, batch {batch}, about {k} a row", build)


def wide_linear(draw: Draw) -> Drawn:
    trainable, selects = draw.chance(0.7 if draw.backward else 0.3), draw.chance(0.3)
    fewest_terms = draw.pick([1, 50_000])  # five free sizes would otherwise make nearly every case tiny
    while True:
        batch, inputs, outputs = draw.batch(), draw.width(), draw.width()
        fan_out, active = draw.count(1, min(outputs, 2048)), draw.k(inputs)
        terms = batch * active * fan_out
        if terms >= fewest_terms and draw.fits(0, 4 * inputs * fan_out, 4 * terms, 2 * batch * outputs):
            break
    k = draw.k(outputs) if selects else None

    def build() -> Comparison:
        layer = WideLinear(
            inputs, outputs, fan_out=fan_out, k=k, trainable=trainable, sparse_grad=trainable, **draw.like
        )
        winners, (targets, weights) = draw.winners(batch, active, inputs), stored_synapses(layer)
        weights = weights.to(draw.dtype).requires_grad_(trainable)
        function = partial(
            functional.wide_linear,
            out_features=outputs,
            fan_out=fan_out,
            seed=layer.seed,
            weight=layer.values,
            sparse_grad=trainable,
        )
        ways = {"stored": stored_wide}
        if weights.is_cpu and not draw.backward:
            ways["stored, in chunks"] = stored_wide_in_chunks
        stored = winners.values, winners.indices, targets, weights, outputs
        baselines = {
            name: Call(
                way if k is None else lambda *inputs, way=way: _top(way(*inputs), k),
                stored,
                [winners.values] + [weights] * trainable,
            )
            for name, way in ways.items()
        }
        ours = Call.of(draw.call(layer, partial(function, k=k)), winners, layer)
        return Comparison(ours, baselines, answer=None if k is None else partial(function, winners))

    words = [f"{inputs}->{outputs}", f"fan-out {fan_out}", f"{active} active", f"batch {batch}"]
    return Drawn(", ".join(words + [f"k={k}"] * selects + ["trainable"] * trainable), build)
