from functools import partial

import pytest
import torch

from sparsecl_kernels.ops import penalties
from sparsecl_kernels.ops.penalties import Penalty, penalised_step

ADAM = partial(torch.optim.Adam, lr=0.01, betas=(0.8, 0.9), eps=1e-3)
SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.8)


def check(size, kind=ADAM, layout=lambda each: each, **options):
    start, anchor, importance = (layout(each) for each in torch.rand(3, size, 3))
    ours, theirs = ([torch.nn.Parameter(start - 0.5) for _ in range(2)] for _ in range(2))
    optimizers = [kind(each, **options) for each in (ours, theirs)]
    path, expected_path = torch.zeros_like(start), torch.zeros_like(start)
    for _ in range(4):
        grad, before = torch.randn_like(start), theirs[0].detach().clone()
        for weight in *ours, *theirs:
            weight.grad = grad.clone()
        penalised_step(optimizers[0], {ours[0]: Penalty(importance, anchor, 0.7, 0.2, path)})
        (0.7 * importance * (theirs[0] - anchor) ** 2 + 0.2 * theirs[0].abs()).sum().backward()
        optimizers[1].step()
        expected_path -= grad * (theirs[0].detach() - before)
    torch.testing.assert_close([ours, path], [theirs, expected_path])
    torch.testing.assert_close(*(each.state_dict()["state"] for each in optimizers))


@pytest.mark.parametrize("kind", [ADAM, partial(ADAM, fused=True), SGD])
@pytest.mark.parametrize("size", [1, 16, 23, 17001])
def test_the_kernel_is_the_optimiser_on_the_penalised_loss(threaded, size, kind, monkeypatch):
    in_torch, steps = penalties._step_in_torch, []
    monkeypatch.setattr(penalties, "_step_in_torch", lambda *args: steps.append(in_torch(*args)))
    check(size, kind)
    assert len(steps) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"weight_decay": 0.1},
        {"amsgrad": True},
        {"kind": SGD, "nesterov": True},
        {"kind": SGD, "dampening": 0.5},
        {"kind": SGD, "momentum": 0},
        {"maximize": True},
        {"layout": torch.t},
        {"layout": torch.Tensor.double},
    ],
)
def test_what_the_kernel_cannot_do_is_done_in_torch(options):
    check(5, **options)
