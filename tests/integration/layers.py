"""The table of layers that must work with the rest of PyTorch. A new layer joins with one line."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn

import sparsecl_kernels as sk

ROWS, IMAGES = (6, 24), (6, 4, 7, 7)


class Entry(NamedTuple):
    """`build` makes a fresh layer on the default device, and `use` brings it to a trained state."""

    build: Callable[[], nn.Module]
    shape: tuple[int, ...] = ROWS
    use: Callable[[nn.Module], object] = lambda layer: None
    is_product: bool = True
    arguments: tuple[object, ...] = ()

    def fresh(self, device="cpu"):
        with torch.device(device):
            return Scaled(self.build(), self.shape, self.arguments)

    def used(self, device="cpu"):
        model = self.fresh(device)
        self.use(model.layer)
        return model


class Scaled(nn.Module):
    """A layer behind a trained scale, so that every model has a parameter and needs the input's gradient."""

    def __init__(self, layer, shape, arguments):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(shape[1:]))
        self.layer, self.arguments = layer, arguments

    def reset_parameters(self):
        nn.init.ones_(self.scale)

    def forward(self, x):
        out = self.layer(x * self.scale, *self.arguments)
        return out.to_dense() if isinstance(out, sk.Winners | sk.RaggedWinners) else out


def mask_at_random(layer):
    layer.set_mask(torch.rand_like(layer.weight) < 0.2)


def supsup():
    layers = sk.nn.SupermaskLinear(24, 16), nn.ReLU(), sk.nn.SupermaskLinear(16, 10)
    return sk.methods.SupSup(nn.Sequential(*layers), 4)


def learn_two_tasks(model):
    for _ in range(2):
        model.begin_task()
        model.end_task()
    return model


def open_a_third_task(model):
    learn_two_tasks(model).begin_task()


class AfterSelection(nn.Module):
    """Gives a layer the `Winners` that it reads."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(sk.functional.select_winners(x, 5))


def wide(**options):
    return AfterSelection(sk.nn.WideLinear(24, 37, fan_out=7, **options))


def mask_synapses(layer):
    layer.inner.set_mask(torch.rand(layer.inner.mask.shape) < 0.8)


class Penalised(nn.Module):
    """A JumpReLU autoencoder whose count of winners reaches the output, and so the gradients."""

    def __init__(self):
        super().__init__()
        self.encoder = sk.nn.JumpReLULinear(24, 11, threshold=0.05, bandwidth=8)
        self.decoder = sk.nn.WinnersLinear(11, 7)

    def forward(self, x):
        out = self.decoder(winners := self.encoder(x))
        return out + (self.encoder.l0(winners)[:, None] / 64).to(out.dtype)


class Diverging(nn.Module):
    """Lets the divergence reach the output, and so the gradients."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        out, divergence = sk.with_divergence(self.inner, x)
        return out + (divergence / 4096).to(out.dtype)


class InContext(nn.Module):
    """Gives a dendritic layer each row as its own context, or one for all."""

    def __init__(self, shared, **options):
        super().__init__()
        self.inner = sk.nn.DendriticLinear(24, 11, segments=3, context_features=24, **options)
        self.shared = shared

    def forward(self, x):
        if self.shared:
            return self.inner(sk.functional.select_winners(x, 5), x.new_ones(24) / 4)
        return self.inner(x, x / 4)


LAYERS = {
    "SparseLinear": Entry(lambda: sk.nn.SparseLinear(24, 11, density=0.3)),
    "SparseLinear-blocks": Entry(lambda: sk.nn.SparseLinear(24, 11, density=0.4, block=(2, 4))),
    "MaskedLinear": Entry(lambda: sk.nn.MaskedLinear(24, 11), use=mask_at_random),
    "MaskedLinear-through": Entry(
        lambda: sk.nn.MaskedLinear(24, 11, straight_through=True), use=mask_at_random
    ),
    "SparseConv2d": Entry(lambda: sk.nn.SparseConv2d(4, 5, 3, padding=1, density=0.3), IMAGES),
    "SparseConv1d": Entry(lambda: sk.nn.SparseConv1d(4, 5, 3, padding=1, density=0.3), IMAGES[:3]),
    "MaskedConv1d": Entry(lambda: sk.nn.MaskedConv1d(4, 5, 3, stride=2), IMAGES[:3], mask_at_random),
    "MaskedConv2d": Entry(lambda: sk.nn.MaskedConv2d(4, 5, 3, stride=2), IMAGES, mask_at_random),
    "KWinners": Entry(lambda: sk.nn.KWinners(24, 0.25), is_product=False),
    "KWinners2d": Entry(lambda: sk.nn.KWinners2d(4, 0.25), IMAGES, is_product=False),
    "KWinners2d-local": Entry(lambda: sk.nn.KWinners2d(4, 0.5, local=True), IMAGES, is_product=False),
    "L0Linear-input": Entry(lambda: sk.nn.L0Linear(24, 11)),
    "L0Linear-output": Entry(lambda: sk.nn.L0Linear(24, 11, gates="output")),
    "L0Linear-weight": Entry(lambda: sk.nn.L0Linear(24, 11, gates="weight")),
    "L0Conv2d-input": Entry(lambda: sk.nn.L0Conv2d(4, 6, 3, groups=2, gates="input"), IMAGES),
    "L0Conv2d-output": Entry(lambda: sk.nn.L0Conv2d(4, 5, 3, padding=1), IMAGES),
    "L0Conv2d-weight": Entry(lambda: sk.nn.L0Conv2d(4, 5, 3, stride=2, gates="weight"), IMAGES),
    "SupermaskLinear": Entry(lambda: sk.nn.SupermaskLinear(24, 11)),
    "SupermaskLinear-density": Entry(lambda: sk.nn.SupermaskLinear(24, 11, density=0.3)),
    "SupermaskLinear-frozen": Entry(lambda: sk.nn.SupermaskLinear(24, 11), use=lambda layer: layer.freeze()),
    "SupermaskLinear-given": Entry(lambda: sk.nn.SupermaskLinear.from_dense(nn.Linear(24, 11), density=0.5)),
    "SupermaskConv2d": Entry(lambda: sk.nn.SupermaskConv2d(4, 5, 3, density=0.5), IMAGES),
    "TopKLinear": Entry(lambda: sk.nn.TopKLinear(24, 11, k=3, relu=True)),
    "TopKLinear-magnitude": Entry(lambda: sk.nn.TopKLinear(24, 11, k=3, magnitude=True)),
    "BatchTopKLinear": Entry(lambda: sk.nn.BatchTopKLinear(24, 11, k=3)),
    "JumpReLULinear": Entry(Penalised),
    "WinnersLinear": Entry(lambda: AfterSelection(sk.nn.WinnersLinear(24, 11))),
    "WideLinear": Entry(wide, use=mask_synapses),
    "WideLinear-trainable": Entry(lambda: wide(trainable=True), use=mask_synapses),
    "WideLinear-winners": Entry(lambda: wide(trainable=True, k=12), use=mask_synapses),
    "BayesianConv2d": Entry(lambda: sk.nn.BayesianConv2d(4, 6, 3, groups=2, rho_init=-3), IMAGES),
    "BayesianLinear": Entry(lambda: sk.nn.BayesianLinear(24, 11, rho_init=-3)),
    "BayesianLinear-divergence": Entry(lambda: Diverging(sk.nn.BayesianLinear(24, 11, prior=(0.5, 1, 0.1)))),
    "DendriticLinear": Entry(lambda: InContext(False)),
    "DendriticLinear-winners": Entry(lambda: InContext(True, k=8)),
    "SupSup": Entry(supsup, use=open_a_third_task),
    "SupSup-finished": Entry(
        supsup, use=lambda model: learn_two_tasks(model).requires_grad_(False), arguments=(1,)
    ),
}

every_device = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def train_step(model, x, run=None, seed=1):
    """The output and the parameters' gradients, from a call of `run` under fixed noise."""
    model.zero_grad()
    torch.manual_seed(seed)
    out = (model if run is None else run)(x)
    out.float().square().mean().backward()
    return out.detach(), {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
