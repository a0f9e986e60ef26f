"""Sparse and masked convolutions against torch's, which gets its input and weight channels-last."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ...baselines import convolution as stock
from ...nn.convolution import MaskedConv2d, SparseConv2d
from ..case import Case, Race, assert_matches

_DENSITY = 0.1
_FORMATS = {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}


def _pruned(device: torch.device) -> tuple[nn.Conv2d, Tensor, Tensor]:
    """A dense layer, the mask that it is zero outside, and an input."""
    dense = nn.Conv2d(256, 256, 3, padding=1, device=device)
    mask = torch.rand_like(dense.weight) < _DENSITY
    dense.weight.data = (dense.weight.data * mask).contiguous(memory_format=torch.channels_last)
    return dense, mask, torch.randn(32, 256, 14, 14, device=device)


def _step(
    forward: Callable[[Tensor], Tensor],
    layer: nn.Module,
    x: Tensor,
    grad: Tensor | None,
    layout: torch.memory_format,
) -> Callable[[], list[Tensor]]:
    """The output and, given `grad`, the gradients of the input and the layer's parameters."""
    x = x.contiguous(memory_format=layout).detach()
    if grad is None:
        return torch.no_grad()(lambda: [forward(x)])
    grad, inputs = grad.contiguous(memory_format=layout), [x.requires_grad_(), *layer.parameters()]
    return lambda: [out := forward(x), *torch.autograd.grad(out, inputs, grad)]


def _sparse(backward: bool, layout: torch.memory_format, device: torch.device) -> Race:
    dense, mask, x = _pruned(device)
    layer, grad = SparseConv2d.from_dense(dense, mask), torch.randn_like(x) if backward else None
    ours, theirs = _step(layer, layer, x, grad, layout), _step(dense, dense, x, grad, torch.channels_last)

    def check() -> None:
        expected = theirs()
        if backward:
            expected[2] = expected[2][mask]
        assert_matches(ours(), expected)

    return Race(ours, {"dense": theirs}, check)


def _masked(device: torch.device) -> Race:
    dense, mask, x = _pruned(device)
    layer, grad = MaskedConv2d.from_dense(dense, mask), torch.randn_like(x)
    factors = mask.float().contiguous(memory_format=torch.channels_last)
    plain = partial(stock.masked_conv2d, layer=dense, mask=factors)

    def with_new_mask(x: Tensor) -> Tensor:
        layer.set_mask(mask)
        return layer(x)

    ours = _step(with_new_mask, layer, x, grad, torch.channels_last)
    return Race(ours, {"dense": _step(plain, dense, x, grad, torch.channels_last)})


_LAYER = "256->256 3x3, 32x14x14, density 0.1"
CASES = [
    *(
        Case("convolution", f"{_LAYER}, {name}{suffix}", partial(_sparse, backward, layout))
        for backward, suffix in ((False, ""), (True, ", with backward"))
        for name, layout in _FORMATS.items()
    ),
    Case("convolution", f"{_LAYER}, training with a new mask every step", _masked, quick=False),
]
