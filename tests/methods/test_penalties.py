from functools import partial

import pytest
import torch

from sparsecl_kernels.methods.continual.penalties import Penalty, penalised_step

ADAM = partial(torch.optim.Adam, lr=0.01, betas=(0.8, 0.9), eps=1e-3)
SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.8)


def check(size, kind=ADAM, **options):
    start, anchor, importance = torch.rand(3, size, 3)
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


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"weight_decay": 0.1}, {"kind": SGD}])
def test_the_step_is_the_optimisers_on_the_penalised_loss(options):
    check(5, **options)
