import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import sparsecl_kernels as sk

from ..integration.layers import LAYERS


def flops(model, x, backward=False):
    with FlopCounterMode(display=False) as counter:
        out = model(x.requires_grad_(backward))
        if backward:
            out.sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("to", ["sparse", "masked"])
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Linear(64, 32), (3, 50, 64)),
        (lambda: nn.Conv1d(8, 16, 3), (2, 8, 20)),
        (lambda: nn.Conv2d(8, 16, 3, stride=2), (2, 8, 9, 9)),
    ],
)
def test_a_quarter_of_the_weights_count_a_quarter_of_torchs_flops(build, shape, to, backward):
    model, x = nn.Sequential(build()), torch.randn(shape)
    dense = flops(model, x, backward)
    assert flops(sk.sparsify_(model, 0.25, to=to), x, backward) == dense / 4


def test_an_autoencoder_counts_its_encoder_whole_and_the_rest_by_winners():
    model = nn.Sequential(sk.nn.BatchTopKLinear(8, 100, bias=False, k=3), sk.nn.WinnersLinear(100, 8))
    assert flops(model, torch.randn(10, 8), backward=True) == 2 * 10 * 8 * (100 + 5 * 3)


@pytest.mark.parametrize("name", [name for name, entry in LAYERS.items() if entry.is_product])
def test_every_product_is_counted_in_both_passes(name):
    model, x = LAYERS[name].used(), torch.randn(LAYERS[name].shape)
    assert 0 < flops(model, x) < flops(model, x, backward=True)
