"""A pruned model for inference on `torch.sparse` CSR, or dense on oneDNN."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import unfold

from ..runtime.torch_compat import onednn_linear, onednn_packed
from .onednn import linear_on_onednn
from .sparse import csr_linear, to_csr


class CsrLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.matrix = to_csr(linear.weight)
        self.bias = linear.weight.new_zeros(linear.out_features) if linear.bias is None else linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return csr_linear(x.flatten(0, -2), self.matrix, self.bias).unflatten(0, x.shape[:-1])


class CsrConv2d(nn.Module):
    """For one group and zero padding. Images go one at a time, so that their patches stay in the cache."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.matrix, self.bias = to_csr(convolution.weight.flatten(1)), convolution.bias
        names = "kernel_size", "dilation", "padding", "stride"
        self.geometry = [getattr(convolution, name) for name in names]

    def forward(self, x: Tensor) -> Tensor:
        kernel, dilation, padding, stride = self.geometry
        height = (x.shape[2] + 2 * padding[0] - dilation[0] * (kernel[0] - 1) - 1) // stride[0] + 1
        if kernel == (1, 1) and padding == (0, 0):
            patches = iter(x[..., :: stride[0], :: stride[1]].flatten(2))
        else:
            patches = (unfold(image, *self.geometry) for image in x)
        out = torch.stack([self.matrix @ each for each in patches]).unflatten(2, (height, -1))
        return out if self.bias is None else out.add_(self.bias[:, None, None])


class PackedLinear(nn.Module):
    """oneDNN on a weight packed for `rows` at a time, as Inductor freezes it. It can be twice MKL's speed."""

    def __init__(self, linear: nn.Linear, rows: int) -> None:
        super().__init__()
        self.packed = onednn_packed(linear.weight.detach(), rows)
        self.bias = linear.bias

    @staticmethod
    def suits(x: Tensor) -> bool:
        """Whether it can run this batch, and may beat `torch.nn.Linear` on it."""
        return x.is_cpu and x.dtype is torch.float32 and len(x) > 1 and torch.backends.mkldnn.is_available()

    def forward(self, x: Tensor) -> Tensor:
        return onednn_linear(x, self.packed, self.bias)


class QuickLinear(nn.Module):
    """A dense layer that trains on oneDNN, forward and backward, where that beats torch's choice of MKL."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return linear_on_onednn(x, self.weight, self.bias)


def to_csr_(model: nn.Module) -> nn.Module:
    return _swap(_swap(model, nn.Linear, CsrLinear), nn.Conv2d, CsrConv2d)


def to_onednn_(model: nn.Module, rows: int) -> nn.Module:
    return _swap(model, nn.Linear, lambda linear: PackedLinear(linear, rows))


def _swap(model: nn.Module, kind: type, baseline: Callable[[Any], nn.Module]) -> nn.Module:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, kind):
            model.set_submodule(name, baseline(layer))
    return model
