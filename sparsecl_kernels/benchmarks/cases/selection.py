"""k-winners and top-k masks against `topk`, `kthvalue` and NumPy's partition."""

from functools import partial

import torch
from torch import nn

from ...baselines import selection as plain
from ...nn.k_winners import KWinners, KWinners2d
from ...ops.selection import k_winners, topk_mask
from ..case import Case, Race, assert_matches


def _k_winners(shape: tuple[int, ...], k: int, dim: int, device: torch.device) -> Race:
    x = torch.randn(shape, device=device)
    baselines = {"topk": partial(plain.k_winners, x, k, dim)}
    if x.is_cpu and dim == -1:
        baselines["NumPy"] = partial(plain.partitioned_k_winners, x, k)
    return Race(partial(k_winners, x, k, dim=dim), baselines)


def _topk_mask(count: int, device: torch.device) -> Race:
    scores, k = torch.randn(count, device=device), count // 10
    ours, theirs = partial(topk_mask, scores, k), partial(plain.topk_mask, scores, k)

    def check() -> None:
        # The baseline keeps every score that ties with the k-th, so the least kept scores are compared.
        kept = scores[ours().to_bool()]
        if len(kept) != k or kept.min() != scores[theirs()].min():
            raise AssertionError("the mask does not hold the k largest scores")

    return Race(ours, {"kthvalue": theirs, "NumPy": partial(plain.partitioned_topk_mask, scores, k)}, check)


def _layer(shape: tuple[int, ...], percent_on: float, local: bool, device: torch.device) -> Race:
    x, grad = torch.randn(shape, device=device, requires_grad=True), torch.randn(shape, device=device)
    ours = (
        KWinners(shape[1], percent_on) if len(shape) == 2 else KWinners2d(shape[1], percent_on, local=local)
    )
    theirs = plain.KWinners(shape[1], percent_on, local)

    def step(layer: nn.Module) -> object:
        out = layer(x)
        return out, torch.autograd.grad(out, x, grad), layer.get_buffer("duty_cycle").flatten()

    def check() -> None:
        # The second step is boosted by the first.
        for _ in range(2):
            assert_matches(step(ours), step(theirs))

    return Race(partial(step, ours.to(device)), {"topk": partial(step, theirs.to(device))}, check)


_IMAGES = 64, 64, 24, 24
CASES = [
    Case("selection", "k_winners 256x2048, k=100", partial(_k_winners, (256, 2048), 100, -1)),
    Case("selection", "k_winners 4096x256, k=32", partial(_k_winners, (4096, 256), 32, -1)),
    Case("selection", "topk_mask, 16M scores", partial(_topk_mask, 16 << 20)),
    Case("selection", "KWinners 256x2048, training", partial(_layer, (256, 2048), 0.05, False)),
    Case("selection", "KWinners2d 64x64x24x24, training", partial(_layer, _IMAGES, 0.1, False)),
    Case("selection", "KWinners2d 64x64x24x24, local", partial(_layer, _IMAGES, 0.1, True)),
]
