"""A pruned model on `torch.sparse` CSR."""

import torch
from torch import Tensor, nn
from torch.nn.functional import unfold

from .sparse import chunked_csr_linear, csr_linear, to_csr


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


def to_csr_(model: nn.Module) -> nn.Module:
    """Swaps every linear and convolutional layer, for inference."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear | nn.Conv2d):
                setattr(parent, name, CsrLinear(child) if isinstance(child, nn.Linear) else CsrConv2d(child))
    return model
