"""The sparse autoencoders and their decoder, against dense products and `embedding_bag`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...baselines import winners as plain
from ...formats.winners import Winners
from ...nn.winners import BatchTopKLinear, JumpReLULinear, TopKLinear, WinnersLinear
from ...ops.selection import select_winners
from ...ops.winners import threshold_linear, topk_linear, winners_linear
from ...runtime.timer import Contender
from ..case import Case, Race, assert_matches
from ..peaks import measure_peak

_FEATURES, _K = 768, 32


def _autoencode(x: Tensor, encoding: Tensor, encoding_bias: Tensor, *decoder: Tensor) -> Tensor:
    return winners_linear(topk_linear(x, encoding, _K, encoding_bias), *decoder)


# The first two baselines have the dense product that our encoder has.
_AUTOENCODERS: dict[str, Callable[..., Tensor]] = {
    "ours": _autoencode,
    "dense": partial(plain.dense_autoencoder, k=_K, matmul=plain.encoder_matmul),
    "embedding_bag": partial(plain.sparse_autoencoder, k=_K, matmul=plain.encoder_matmul),
    "embedding_bag, stock GEMM": partial(plain.sparse_autoencoder, k=_K, matmul=plain.stock_matmul),
}


def _inputs(width: int, batch: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    shapes = (batch, _FEATURES), (width, _FEATURES), (width,), (width, _FEATURES), (_FEATURES,)
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def _step(autoencode: Callable[..., Tensor], inputs: list[Tensor]) -> object:
    out = autoencode(*inputs)
    return out, torch.autograd.grad(out, inputs, inputs[0].detach())


def _autoencoder(
    width: int, batch: int, baselines: list[str], device: torch.device, dtype: torch.dtype = torch.float32
) -> Race:
    inputs = _inputs(width, batch, dtype, device)

    def with_our_winners(
        x: Tensor, encoding: Tensor, encoding_bias: Tensor, decoding: Tensor, bias: Tensor
    ) -> Tensor:
        # Near ties fall as rounding has it, so the winners are compared without their places.
        winners, scores = (
            topk_linear(x, encoding, _K, encoding_bias),
            torch.addmm(encoding_bias, x, encoding.T),
        )
        assert_matches(winners.values.sort(descending=True).values, scores.topk(_K).values)
        return (
            plain.decode(scores.gather(1, winners.indices).float(), winners.indices, decoding.float()).to(
                dtype
            )
            + bias
        )

    ours, *theirs = (partial(_step, _AUTOENCODERS[name], inputs) for name in ("ours", *baselines))
    return Race(
        ours,
        dict(zip(baselines, theirs, strict=True)),
        lambda: assert_matches(ours(), _step(with_our_winners, inputs)),
    )


def _lone_call(name: str, width: int, batch: int, backward: bool) -> Contender:
    inputs = _inputs(width, batch, torch.float32, torch.device("cpu"))
    return partial(_step, _AUTOENCODERS[name], inputs) if backward else partial(_AUTOENCODERS[name], *inputs)


def _autoencoder_with_peaks(width: int, batch: int, device: torch.device) -> Race:
    """The bytes are the most that a step adds to its process, less the weights' gradients once they exist."""
    gradients, nbytes = 2 * width * _FEATURES * torch.float32.itemsize, {}
    for name in "ours", "embedding_bag":
        forward, step = (
            measure_peak(partial(_lone_call, name, width, batch, each)) for each in (False, True)
        )
        nbytes[name] = max(forward.run - forward.built, step.run - step.built - gradients)
    return replace(_autoencoder(width, batch, ["embedding_bag"], device), nbytes=nbytes)


def _varying(
    kind: type[BatchTopKLinear | JumpReLULinear], width: int, batch: int, device: torch.device
) -> Race:
    """A training step through the layers. Rows differ in norm, as real activations do, and so in winners."""
    x = torch.randn(batch, _FEATURES, device=device) * torch.randn(batch, 1, device=device).mul_(0.1).exp_()
    topk, decoder = (
        TopKLinear(_FEATURES, width, k=_K, device=device),
        WinnersLinear(width, _FEATURES, device=device),
    )
    encoder: BatchTopKLinear | JumpReLULinear = BatchTopKLinear(_FEATURES, width, k=_K, device=device)
    encoder(x)
    if kind is JumpReLULinear:
        encoder = JumpReLULinear(
            _FEATURES, width, threshold=float(encoder.threshold), bandwidth=0.05, device=device
        )

    def step(encoder: torch.nn.Module, out: Tensor, l0: Tensor | None = None) -> object:
        loss = (out - x).square().mean() + (0 if l0 is None else l0.mean() / 1000)
        return out, torch.autograd.grad(loss, [*encoder.parameters(), *decoder.parameters()])

    def ours() -> object:
        winners = encoder(x)
        return step(
            encoder, decoder(winners), encoder.l0(winners) if isinstance(encoder, JumpReLULinear) else None
        )

    def dense(as_ours: bool = False) -> object:
        scores = plain.dense_linear(x, encoder.weight.T, encoder.bias)
        if as_ours:  # a score within rounding of a threshold could fall either way, so ours stand in for them
            with torch.no_grad():
                near = threshold_linear(x, encoder.weight, encoder.threshold - 0.05, encoder.bias).to_dense()
                rounded = scores.where(near == 0, near)
                assert_matches(rounded, scores)
                scores.copy_(rounded)
        if isinstance(encoder, JumpReLULinear):
            hidden, l0 = plain.jump_relu(scores, encoder.threshold, encoder.bandwidth)
        else:
            hidden, l0 = plain.batch_topk(scores, _K), None
        return step(encoder, plain.dense_linear(hidden, decoder.weight, decoder.bias), l0)

    baselines = {"dense": dense, "our top-k": lambda: step(topk, decoder(topk(x)))}
    return Race(ours, baselines, lambda: assert_matches(ours(), dense(as_ours=True)))


def _transposed(batch: int, units: int, backward: bool, device: torch.device) -> Race:
    """A decoder kept as a `torch.nn.Linear`."""
    winners = select_winners(torch.randn(batch, units, device=device), _K)
    values, grad = winners.values.requires_grad_(backward), torch.randn(batch, _FEATURES, device=device)
    by_unit = torch.randn(units, _FEATURES, device=device, requires_grad=backward)
    by_feature = by_unit.detach().T.contiguous().requires_grad_(backward)

    def step(weight: Tensor, laid_out: Callable[[Tensor], Tensor]) -> object:
        weight.grad = values.grad = None
        out = winners_linear(winners, laid_out(weight))
        if backward:
            out.backward(grad)
        return out

    baselines = {
        "a contiguous copy": partial(step, by_feature, lambda weight: weight.T.contiguous()),
        "our own layout": partial(step, by_unit, lambda weight: weight),
    }
    return Race(partial(step, by_feature, Tensor.t), baselines)


def _decoder(batch: int, units: int, features: int, k: int, backward: bool, device: torch.device) -> Race:
    winners = select_winners(torch.randn(batch, units, device=device), k)
    inputs = (
        winners.values.requires_grad_(backward),
        torch.randn(units, features, device=device, requires_grad=backward),
    )
    grad = torch.randn(batch, features, device=device)

    def step(decode: Callable[[Winners, Tensor], Tensor]) -> object:
        out = decode(winners, inputs[1])
        return (out, torch.autograd.grad(out, inputs, grad)) if backward else out

    baseline = partial(step, lambda winners, weight: plain.decode(winners.values, winners.indices, weight))
    return Race(partial(step, winners_linear), {"embedding_bag": baseline})


CASES = [
    Case(
        "winners",
        "autoencoder 768->16384->768, k=32, batch 1024, with backward",
        partial(_autoencoder, 16384, 1024, list(_AUTOENCODERS)[1:]),
        quick=False,
    ),
    Case(
        "winners",
        "autoencoder 768->131072->768, k=32, batch 1024, peak memory",
        partial(_autoencoder_with_peaks, 131072, 1024),
        quick=False,
    ),
    Case(
        "winners",
        "autoencoder 768->6000->768, k=32, batch 200, with backward",
        partial(_autoencoder, 6000, 200, list(_AUTOENCODERS)[1:]),
    ),
    *(
        Case(
            "winners",
            f"{name} autoencoder 768->{width}->768, 32 a row, batch {batch}, with backward",
            partial(_varying, kind, width, batch),
            quick=False,
        )
        for name, kind in (("BatchTopK", BatchTopKLinear), ("JumpReLU", JumpReLULinear))
        for width, batch in ((16384, 1024), (6000, 200))
    ),
    *(
        Case(
            "winners",
            f"winners_linear {batch}x16384->768, k=32, transposed weight" + ", with backward" * backward,
            partial(_transposed, batch, 16384, backward),
            quick=False,
        )
        for batch, backward in ((1, False), (1024, False), (1024, True))
    ),
    Case(
        "winners",
        "winners_linear 256x2048->2048, k=100",
        partial(_decoder, 256, 2048, 2048, 100, False),
    ),
    Case(
        "winners",
        "winners_linear 256x2048->2048, k=100, with backward",
        partial(_decoder, 256, 2048, 2048, 100, True),
    ),
    Case("winners", "winners_linear 256x16384->768, k=64", partial(_decoder, 256, 16384, 768, 64, False)),
    Case(
        "winners",
        "autoencoder 768->65536->768, k=32, batch 8192, with backward, bfloat16",
        partial(_autoencoder, 65536, 8192, ["dense", "embedding_bag"], dtype=torch.bfloat16),
        "cuda",
    ),
]
