"""Sizes and accidents that only the Triton selection has paths for."""

import math
from unittest import mock

import pytest
import torch

from sparsecl_kernels.functional import k_winners, select_winners, topk_mask

from ..support import on_reference

lists = pytest.importorskip("sparsecl_kernels.ops.selection.gpu.lists")
threshold_filter = pytest.importorskip("sparsecl_kernels.ops.selection.gpu.threshold_filter")
pytestmark = pytest.mark.parametrize("device", ["triton"], indirect=True)

SPECIALS = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-42, -1e-42, 3e38])
FILLS = {
    "normal": lambda shape: torch.randn(shape),
    "relu": lambda shape: torch.randn(shape).sub(2).relu(),
    "constant": lambda shape: torch.full(shape, -2.5),
    "sorted": lambda shape: torch.randn(shape).sort().values,
    "heavy-tailed": lambda shape: torch.randn(shape).mul(20).exp(),
    "specials": lambda shape: SPECIALS[torch.randint(len(SPECIALS), shape)],
    "nan": lambda shape: torch.full(shape, math.nan),
    "minus infinity": lambda shape: torch.full(shape, -math.inf),
}


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(5, 64), (2, 1001), (1, 16_411)])
def test_every_kind_of_row_is_exact(device, shape, dtype, fill):
    x = FILLS[fill](shape).to(dtype).float().to(device, dtype)
    if dtype is torch.bfloat16:  # the interpreter flushes its subnormals
        x = x.masked_fill(x.abs() < 1e-37, 0)
    for k in (0, 1, shape[1] // 7, shape[1] // 2, shape[1]) if shape[0] > 1 else (shape[1] // 3,):
        assert_same(k_winners(x, k), on_reference(k_winners, x, k))


def test_long_rows_boost_rectify_and_stride(device):
    x, boost = torch.randn(1, 8200, 2, device=device), torch.rand(8200, 1, device=device)
    options = {"dim": 1, "boost": boost, "relu": True}
    assert_same(k_winners(x, 6000, **options), on_reference(k_winners, x, 6000, **options))


@pytest.mark.parametrize("fill", FILLS)
def test_few_winners_are_found_through_block_maxima(device, fill):
    x, boost = (
        FILLS[fill]((2, 4203)).to(device),
        torch.rand(4203, device=device) if fill == "normal" else None,
    )
    options = {"boost": boost, "relu": fill == "specials"}
    with mock.patch.object(lists, "has_few_winners", lambda source, *_: source.n == 4203):
        listed, placed = select_winners(x, 33, **options), k_winners(x.requires_grad_(), 33, **options)
    want = on_reference(select_winners, x, 33, **options)
    assert_same((listed.values, listed.indices), (want.values, want.indices))
    want = on_reference(k_winners, x, 33, **options)
    assert_same((placed, *torch.autograd.grad(placed.sum(), x)), (want, *torch.autograd.grad(want.sum(), x)))


def test_winners_are_listed_across_stretches(device):
    x = torch.randn(2, 70_000, device=device)
    got, want = select_winners(x, 300), on_reference(select_winners, x, 300)
    assert_same((got.values, got.indices), (want.values, want.indices))


@pytest.mark.parametrize("fill", ["normal", "relu"])
def test_candidates_are_filtered_again(device, fill):
    scores = [FILLS[fill]((size,)).to(device) for size in (150_000, 3, 4096, 30_001)]
    for got, want in zip(topk_mask(scores, 90_000), on_reference(topk_mask, scores, 90_000), strict=True):
        assert torch.equal(got.words, want.words)


def test_overflowing_candidates_still_give_the_exact_answer(device):
    x = torch.randn(1, 16_501, device=device).round()
    with mock.patch.object(threshold_filter, "_capacity", return_value=16):
        assert_same(k_winners(x, 5000), on_reference(k_winners, x, 5000))


def test_a_misleading_sample_still_gives_the_exact_answer(device):
    x = torch.randn(1, 16_501, device=device)
    bracket = threshold_filter._bracket

    def aim_elsewhere(programs, records, source, k, size, **settings):
        bracket(programs, records, source, k // 2, size, **settings)
        records[:, 0] = k

    with mock.patch.object(threshold_filter, "_bracket", aim_elsewhere):
        assert_same(k_winners(x, 8000), on_reference(k_winners, x, 8000))
