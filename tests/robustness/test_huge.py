"""Tensors of more than 2^31 elements. Each test needs up to 10 GB, so run them one at a time.

Inputs are zero but for a few values at either end, and pages that are never written take no memory. An offset
that wrapped would read the wrong end or crash.
"""

import numpy as np
import pytest
import torch
from torch.nn.functional import conv2d, linear
from torch.testing import assert_close

import sparsecl_kernels as sk
from sparsecl_kernels import BitMask, MaskStack, Pattern, Winners
from sparsecl_kernels import functional as F

slow = pytest.mark.slow
HALF = torch.bfloat16
ROWS, COLUMNS, END = 2**16 + 64, 2**15, 64  # the last END rows lie past 2^31
COUNT = ROWS * COLUMNS


def zeros(*shape, dtype=HALF):
    return torch.from_numpy(np.zeros(np.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


def ending_in(end, rows=ROWS):
    tensor = zeros(rows, *end.shape[1:], dtype=end.dtype)
    tensor[-len(end) :] = end
    return tensor


def mask_ending_in(end):
    return BitMask(ending_in(BitMask.from_bool(end).words, COUNT // 32), (ROWS, COLUMNS))


def randn(*shape):
    return torch.randn(shape, dtype=HALF)


def assert_near(got, want):
    assert want.any()
    assert_close(got.float(), want.float(), rtol=0.02, atol=0.02 * want.abs().max().item())


def assert_ends_in(got, want):
    assert_near(got[-len(want) :], want)
    assert not got[: len(want)].any()


@slow
def test_bits():
    end = torch.rand(END, COLUMNS) < 0.5
    mask = BitMask.from_bool(ending_in(end))
    assert mask.count() == end.sum()
    assert mask.to_bool()[-END:].equal(end)


@slow
def test_a_sparse_product_of_a_huge_batch():
    layer, end = sk.nn.SparseLinear(COLUMNS, 16, bias=False, density=0.01, dtype=HALF), randn(END, COLUMNS)
    x, grad, weight = (
        ending_in(end).requires_grad_(),
        ending_in(randn(END, 16)),
        layer.weight.detach().float(),
    )
    (out := layer(x)).backward(grad)
    assert_ends_in(out, linear(end.float(), weight))
    assert_ends_in(x.grad, grad[-END:].float() @ weight)
    assert_near(layer.values.grad, (grad[-END:].float().T @ end.float())[layer.pattern.to_mask()])


@slow
def test_a_pattern_of_as_many_entries():
    col = torch.arange(COLUMNS, dtype=torch.int32).short().repeat(ROWS)
    pattern = Pattern(torch.arange(ROWS + 1) * COLUMNS, col, (ROWS, COLUMNS))
    end, x, grad = randn(END, COLUMNS), randn(1, COLUMNS).requires_grad_(), ending_in(randn(END))
    values = ending_in(end).flatten().requires_grad_()
    (out := F.sparse_linear(x, values, pattern)).backward(grad[None])
    assert_ends_in(out[0], end.float() @ x[0].float())
    assert_near(x.grad[0], grad[-END:].float() @ end.float())
    assert_ends_in(values.grad.view(ROWS, COLUMNS), grad[-END:, None] * x)


@slow
@pytest.mark.parametrize("batch", [1, 64])
def test_a_masked_weight(batch):
    end, kept, x = randn(END, COLUMNS), torch.rand(END, COLUMNS) < 0.1, randn(batch, COLUMNS)
    weight, grad = ending_in(end).requires_grad_(), randn(batch, ROWS)
    (out := F.masked_linear(x, weight, mask_ending_in(kept))).backward(grad)
    assert_ends_in(out.T, (end * kept).float() @ x.float().T)
    assert_ends_in(weight.grad, grad[:, -END:].float().T @ x.float() * kept)


@slow
@pytest.mark.parametrize("groups", [1, 16])
def test_a_convolution(groups):
    layer = sk.nn.SparseConv2d(16, 16, 3, 2, groups=groups, bias=False, density=0.02, dtype=HALF)
    end = randn(2, 16, 256, 256)
    with torch.no_grad():
        assert_ends_in(layer(ending_in(end, 2050)), conv2d(end, layer.weight, stride=2, groups=groups))


@slow
def test_the_gradient_of_a_convolution():
    layer = sk.nn.SparseConv2d(16, 2, 3, 2, bias=False, density=0.02, dtype=HALF)
    end, grad = randn(2, 16, 256, 256), randn(2, 2, 127, 127)
    want = torch.autograd.grad(conv2d(end, layer.weight, stride=2), layer.values, grad)[0]
    assert_near(
        torch.autograd.grad(layer(ending_in(end, 2050)), layer.values, ending_in(grad, 2050))[0], want
    )


@slow
@pytest.mark.parametrize("contests", [ROWS, 1])
def test_selection(contests):
    end = torch.zeros(END, COLUMNS, dtype=HALF)
    end[-1, -100:] = torch.arange(1, 101)
    x, want = ending_in(end).view(contests, -1), end.where(end > 90, 0)
    assert_ends_in(F.k_winners(x, 10).view(ROWS, COLUMNS), want)
    assert F.select_winners(x, 10).indices[-1].tolist() == list(range(x.shape[1] - 10, x.shape[1]))


@slow
def test_selection_along_an_inner_side():
    end = randn(END, 16, COLUMNS // 16)
    assert_ends_in(
        F.k_winners(ending_in(end), 1, dim=1), torch.zeros_like(end).scatter(1, *reversed(end.max(1, True)))
    )


@slow
def test_a_mask_of_the_largest():
    end = randn(END, COLUMNS)
    mask = F.topk_mask(ending_in(end), int((end > 0).sum()))
    assert mask.words.equal(mask_ending_in(end > 0).words)


@slow
def test_an_encoder_and_a_decoder():
    units, end, x = COUNT // 1024, randn(2048, 1024), randn(3, 1024)
    weight = ending_in(end, units).requires_grad_()
    chosen = F.topk_linear(x, weight.detach(), 8)
    assert_near(chosen.values.sort().values, linear(x, end).topk(8).values.flip(1))
    (out := F.winners_linear(chosen, weight)).backward(x)
    dense = Winners(chosen.values.float(), chosen.indices - (units - 2048), 2048).to_dense()
    assert_near(out, dense @ end.float())
    assert_ends_in(weight.grad, dense.T @ x.float())


@slow
def test_gates():
    end = randn(END, COLUMNS)
    log_alpha = ending_in(end)
    assert_near(F.hard_concrete(log_alpha, training=False)[-END:], (end.sigmoid() * 1.2 - 0.1).clamp(0, 1))
    each = F.expected_l0(torch.zeros(()))
    assert_close(F.expected_l0(log_alpha, dtype=torch.float32), each * 2**31 + F.expected_l0(end.float()))


@slow
@pytest.mark.parametrize("sample", [F.hard_concrete, lambda x, seed: F.gaussian_sample(x, x, seed=seed)[0]])
def test_noise_does_not_repeat(sample):
    out = sample(zeros(ROWS, COLUMNS), seed=1)
    first, last = out[:END].flatten().float(), out[-END:].flatten().float()
    assert_near(last.std(), first.std())
    assert torch.stack([first, last]).corrcoef()[0, 1].abs() < 0.01


@slow
def test_supermasks():
    end, x = randn(END, COLUMNS), randn(2, COLUMNS)
    kept, weight = end > 0, ending_in(end)
    mask, stack = mask_ending_in(kept), MaskStack(mask_ending_in(kept).words[None], (ROWS, COLUMNS))
    assert_ends_in(F.supermask(weight, weight), end * kept)
    assert_ends_in(F.superpose(weight, stack, torch.full((1,), 2.0)), 2 * end * kept)
    assert_near(F.masked_sums(weight, weight, stack)[0], (end * kept).float().square().sum())
    assert_ends_in(F.stacked_linear(x, weight, stack)[..., 0].T, (end * kept).float() @ x.float().T)
    assert_ends_in(F.supermask_linear(x, mask, mask, 1.0).T, -kept.float() @ x.float().T)


@slow
def test_a_wide_layer_of_as_many_synapses():
    end, kept = randn(END, COLUMNS), torch.rand(END, COLUMNS) < 0.5
    chosen = Winners(randn(END, 1), torch.arange(ROWS - END, ROWS)[:, None], ROWS)
    layer = {"fan_out": COLUMNS, "seed": 1, "weight": ending_in(end), "mask": mask_ending_in(kept)}
    assert_near(F.wide_linear(chosen, COLUMNS, **layer), chosen.values * end * kept)  # a stripe an output


@slow
def test_a_wide_layer_of_as_many_outputs():
    layer = sk.nn.WideLinear(100, COLUMNS, fan_out=16)
    chosen = Winners(torch.randn(END, 2), torch.randint(100, (END, 2)), 100)
    assert_ends_in(layer(Winners(ending_in(chosen.values), ending_in(chosen.indices), 100)), layer(chosen))


@pytest.mark.parametrize(
    "make",
    [
        lambda: sk.nn.WideLinear(2**31, 8, fan_out=2),
        lambda: sk.nn.WideLinear(8, 2**31, fan_out=2),
        lambda: sk.nn.SparseLinear(2**31, 1, density=1e-9),
        lambda: sk.nn.SparseConv2d(2**29, 1, 2, density=1e-9),
        lambda: Pattern.from_csr(torch.zeros(2).long(), torch.zeros(0).long(), (1, 2**31)),
    ],
)
def test_a_side_of_as_many_is_refused(make):
    with pytest.raises(ValueError, match="2147483647"):
        make()
