import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsecl_kernels import Pattern
from sparsecl_kernels.functional import random_absent, topk_gradient
from sparsecl_kernels.ops.regrowth import strips

from ..support import dtypes, layouts, on_reference, relaid, seeds

sides, densities = st.sampled_from([1, 2, 7, 17, 70]), st.sampled_from([0, 0.1, 0.9, 1])


def whole_numbers(*shape, most=3):
    """Their sums are exact in any order, and often tie."""
    return torch.randint(-most, most + 1, shape).float()


def by_sorting(x, grad, mask, k):
    magnitudes = (grad.double().flatten(0, -2).T @ x.double().flatten(0, -2)).abs().masked_fill(mask, -1)
    chosen = magnitudes.flatten().argsort(descending=True, stable=True)[:k].sort().values
    return torch.stack(torch.unravel_index(chosen, mask.shape))


@settings(max_examples=12)
@given(sides, sides, st.sampled_from([0, 1, 5, 130]), densities, st.floats(0, 1), dtypes, layouts, seeds)
def test_the_largest_absent_gradients_win_and_then_the_lowest_indices(
    device, monkeypatch, rows, columns, batch, density, share, dtype, layout, seed
):
    monkeypatch.setattr(strips, "_STRIP", 1000)
    torch.manual_seed(seed)
    x, grad = whole_numbers(1, batch, columns), whole_numbers(1, batch, rows)
    mask = torch.rand(rows, columns) < density
    k = round(share**2 * int((~mask).sum()))
    given_x, given_grad = (relaid(each.to(device, dtype), layout) for each in (x, grad))
    got = topk_gradient(given_x, given_grad, Pattern.from_mask(mask.to(device)), k)
    assert got.cpu().equal(by_sorting(x, grad, mask, k))


@pytest.mark.parametrize("scale", ["even", "rising", "zero"])
@pytest.mark.parametrize("k", [1, 900, 9000])
def test_threads_share_a_threshold_that_rises_many_times(threaded, scale, k):
    x, grad = whole_numbers(20, 300), whole_numbers(20, 650, most=0 if scale == "zero" else 3)
    grad *= torch.arange(650) if scale == "rising" else 1
    mask = torch.rand(650, 300) < 0.2
    assert topk_gradient(x, grad, Pattern.from_mask(mask), k).equal(by_sorting(x, grad, mask, k))


def test_nan_ranks_above_infinity(device):
    x, grad = (
        torch.tensor([[1, torch.inf, torch.nan, torch.nan]], device=device),
        torch.ones(1, 2, device=device),
    )
    pattern = Pattern.from_mask(torch.tensor([[0, 0, 1, 0], [0, 0, 0, 0]], dtype=torch.bool, device=device))
    assert topk_gradient(x, grad, pattern, 2).tolist() == [[0, 1], [3, 2]]
    assert topk_gradient(x, grad, pattern, 4).tolist() == [[0, 0, 1, 1], [1, 3, 2, 3]]


@settings(max_examples=8)
@given(st.sampled_from([1, 7, 17]), sides, densities, seeds)
def test_a_draw_of_every_absent_entry_has_each_once_on_any_back_end(device, rows, columns, density, seed):
    torch.manual_seed(seed)
    mask = (torch.rand(rows, columns) < density * 2 * torch.rand(rows, 1)).to(device)
    absent, pattern = (~mask).nonzero(), Pattern.from_mask(mask)
    torch.manual_seed(seed)
    drawn = random_absent(pattern, len(absent))
    assert sorted(drawn.T.tolist()) == absent.tolist()
    torch.manual_seed(seed)
    assert on_reference(random_absent, pattern, len(absent) // 2).equal(drawn[:, : len(absent) // 2])


@pytest.mark.parametrize("columns", [3, 40])
def test_every_pair_of_absent_entries_is_as_likely_as_any_other(columns):
    mask = torch.zeros(3, columns, dtype=torch.bool)
    mask[0, 1:], mask[1, 0] = True, True
    pattern, count, draws = Pattern.from_mask(mask), 2 * columns, 10_000
    rank = (~mask).flatten().cumsum(0).view_as(mask) - 1
    first, second = rank[torch.stack([random_absent(pattern, 2) for _ in range(draws)]).unbind(1)].T
    seen = torch.bincount(first * count + second, minlength=count**2)[~torch.eye(count).bool().flatten()]
    expected = draws / len(seen)
    chi_square = float(((seen - expected) ** 2 / expected).sum())
    assert abs(chi_square - len(seen)) < 4 * (2 * len(seen)) ** 0.5


def test_a_draw_reaches_all_of_a_matrix_too_large_for_any_mask(device):
    side = 2**31 - 1
    pattern = Pattern.from_csr(torch.tensor([0, 1, 1, 3]), torch.tensor([5, 0, side - 1]), (3, side))
    row, column = random_absent(pattern.to(device), 500).cpu()
    assert set(row.tolist()) == {0, 1, 2}
    assert 0 <= column.min() < side // 20
    assert side * 0.95 < column.max() < side


def test_more_entries_than_are_absent_raise():
    pattern = Pattern.from_mask(torch.eye(3).bool())
    with pytest.raises(ValueError, match="k must be between 0 and 6"):
        random_absent(pattern, 7)
    with pytest.raises(ValueError, match=r"grad_output must have shape \(2, 3\)"):
        topk_gradient(torch.ones(2, 3), torch.ones(3, 3), pattern, 1)


def test_both_compile_whole():
    mask = torch.rand(5, 9) < 0.5
    x, grad, pattern = whole_numbers(4, 9), whole_numbers(4, 5), Pattern.from_mask(mask)

    def grow(x, grad):
        return topk_gradient(x, grad, pattern, 3), random_absent(pattern, 3)

    largest, drawn = torch.compile(grow, fullgraph=True, backend="aot_eager")(x, grad)
    assert largest.equal(by_sorting(x, grad, mask, 3))
    assert not mask[tuple(drawn)].any()
