"""A model and a batch for each family of kernels, large enough to be shared among threads.

The job grows in step with `scale`. Where a dense equal would grow with its square, so much the better a test.
"""

import torch
from torch import nn

import sparsecl_kernels as sk


class Select(nn.Module):
    def forward(self, x):
        return sk.functional.select_winners(x, 32)


def masked(layer):
    layer.set_mask(torch.rand(layer.weight.shape) < 0.02)
    return layer


def supsup(scale):
    model = sk.methods.SupSup(nn.Sequential(sk.nn.SupermaskLinear(256, 64), sk.nn.SupermaskLinear(64, 12)), 4)
    for _ in range(8 * scale):
        model.begin_task()
        model.end_task()
    model.mode = "one-shot"
    return model


def wide(width, **options):
    return nn.Sequential(Select(), sk.nn.WideLinear(width, width, fan_out=64, trainable=True, **options))


# What builds the model, and what makes the shape of its input.
WORKLOADS = {
    "sparse": (lambda n: sk.nn.SparseLinear(1024 * n, 1024 * n, density=0.03 / n), lambda n: (48, 1024 * n)),
    "sparse, one row": (lambda n: sk.nn.SparseLinear(1024, 512 * n, density=0.2), lambda n: (1, 1024)),
    "masked": (lambda n: masked(sk.nn.MaskedLinear(512, 256 * n)), lambda n: (192, 512)),
    "convolution": (lambda n: sk.nn.SparseConv2d(32, 32, 3, density=0.1), lambda n: (2, 32, 20, 20 * n)),
    "k-winners": (lambda n: sk.nn.KWinners(4000 * n, 0.05), lambda n: (16, 4000 * n)),
    "winners": (
        lambda n: nn.Sequential(sk.nn.TopKLinear(32, 1024 * n, k=16), sk.nn.WinnersLinear(1024 * n, 64)),
        lambda n: (48, 32),
    ),
    "gates": (lambda n: sk.nn.L0Linear(256, 256 * n, gates="weight"), lambda n: (4, 256)),
    "gaussian": (lambda n: sk.nn.BayesianLinear(256, 256 * n), lambda n: (4, 256)),
    "supermask": (lambda n: sk.nn.SupermaskLinear(512, 256 * n, density=0.3), lambda n: (4, 512)),
    "frozen supermask": (lambda n: sk.nn.SupermaskLinear(1024, 256 * n).freeze(), lambda n: (4, 1024)),
    "superposition": (supsup, lambda n: (4, 256)),
    "wide": (lambda n: wide(2048 * n, k=32), lambda n: (16, 2048 * n)),
}


def workload(name, scale=1):
    build, shape = WORKLOADS[name]
    return build(scale), torch.randn(shape(scale), requires_grad=True)


def step(model, x):
    """The output, and the gradients of the input and the parameters. It writes to none of them."""
    out = model(x).to_dense()
    leaves = [x, *(each for each in model.parameters() if each.requires_grad)]
    return out.detach(), torch.autograd.grad(out, leaves, out.detach(), allow_unused=True)
