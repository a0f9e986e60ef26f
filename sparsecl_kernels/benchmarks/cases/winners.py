"""The top-k autoencoder and its decoder, against dense products and `embedding_bag`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...baselines import winners as plain
from ...formats.winners import Winners
from ...ops.selection import select_winners
from ...ops.winners import topk_linear, winners_linear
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
