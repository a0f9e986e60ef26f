import itertools

import pytest
import torch

from sparsecl_kernels.baselines.one_shot import sparsegpt, wanda
from sparsecl_kernels.compress.allocation import allocate
from sparsecl_kernels.compress.solver import LeastSquares, Moments
from sparsecl_kernels.compress.structures import project


def correlated(rows, width):
    return torch.randn(rows, 6) @ torch.randn(6, width) + 0.5 * torch.randn(rows, width) * torch.rand(width)


def solved(weight, x, density, structure=None):
    moments = Moments(weight[None], centred=False)
    moments.add(x.T[None], weight[None] @ x.T)
    assert moments.finish()

    def projection(scaled, done):
        return project([scaled[0]], density + (1 - done) * (1 - density), structure)[0][None]

    return [each[0] for each in LeastSquares(moments, weight[None]).solve(projection)]


def test_centred_sums_survive_a_large_offset_and_any_batching():
    x, y = torch.randn(1, 400, 2000) + 1000, torch.randn(1, 3, 2000) + torch.arange(2000) / 500
    moments = Moments(torch.zeros(1, 3, 400), centred=True)
    for pair in zip(*(each.split([1, 0, 900, 1099], 2) for each in (x, y)), strict=True):
        moments.add(*pair)
    moments.finish()
    x, y = (each.double() - each.double().mean(2, keepdim=True) for each in (x, y))
    torch.testing.assert_close(moments.gram.tril().double(), (x @ x.mT).tril(), atol=0.1, rtol=1e-4)
    torch.testing.assert_close(moments.cross.double(), y @ x.mT, atol=0.5, rtol=1e-3)


def test_the_kept_weights_are_nearly_the_least_squares_ones():
    weight, x = torch.randn(8, 24), torch.randn(3000, 24) @ (torch.eye(24) + 0.1 * torch.randn(24, 24))
    mask, fitted = solved(weight, x, 0.25)
    assert mask.sum() == 48
    assert not fitted[~mask].any()
    for dense, kept, got in zip(weight, mask, fitted, strict=True):
        best = torch.linalg.lstsq(x[:, kept], x @ dense[:, None]).solution[:, 0]
        torch.testing.assert_close(got[kept], best, atol=0.05, rtol=0.02)


@pytest.mark.parametrize(("density", "structure"), [(0.5, None), (0.5, "2:4"), (0.2, None)])
def test_it_beats_sparsegpt_which_beats_wanda(density, structure):
    weight, x = torch.randn(32, 160), correlated(2000, 160)
    rivals = [
        sparsegpt(weight, x.T @ x, density, bool(structure)),
        wanda(weight, x.square().sum(0), density, bool(structure)),
    ]
    assert [float(each.bool().float().mean()) for each in rivals] == pytest.approx([density] * 2, abs=1e-3)
    errors = [
        float((x @ (each - weight).T).norm()) for each in [solved(weight, x, density, structure)[1], *rivals]
    ]
    assert errors == sorted(errors)


def test_sparsegpt_mends_a_pruned_weight_as_the_optimal_brain_surgeon_does():
    weight, x = torch.tensor([[0.01, 2.0, -3.0, 1.5]]), torch.randn(200, 4) + torch.randn(200, 1)
    damped = x.T @ x + 0.01 * (x.T @ x).diagonal().mean() * torch.eye(4)
    inverse = damped.inverse()
    torch.testing.assert_close(sparsegpt(weight, x.T @ x, 0.75), weight - 0.01 * inverse[0] / inverse[0, 0])


@pytest.mark.parametrize(
    "x", [torch.zeros(50, 12), torch.ones(50, 12), torch.eye(12)[:2], torch.zeros(0, 12)]
)
def test_dead_repeated_and_missing_inputs_leave_the_weights_near_the_dense_ones(x):
    weight = torch.randn(5, 12)
    torch.testing.assert_close(solved(weight, x, 1.0)[1], weight, atol=1e-3, rtol=1e-3)
    mask, fitted = solved(weight, x, 0.5)
    assert mask.sum() == 30
    assert fitted.abs().max() < 3 * weight.abs().max()


@pytest.mark.parametrize(
    ("shape", "density"), [*itertools.product([(6, 16), (5, 7), (1, 2)], [0.5, 0.3, 0.05, 0])]
)
def test_two_of_four_keeps_the_largest_that_the_pattern_allows(shape, density):
    weight = torch.randint(-4, 5, shape).float()
    [mask] = project([weight], density, "2:4")
    allowed = []
    for kept, group in zip(mask.split(4, 1), weight.abs().split(4, 1), strict=True):
        assert kept.sum(1).max() <= 2
        allowed += group.sort(descending=True).values[:, :2].flatten().tolist()
    assert (
        sorted(weight[mask].abs().tolist())[::-1] == sorted(allowed)[::-1][: round(density * weight.numel())]
    )


def test_blocks_are_kept_whole_and_cut_off_at_the_edges():
    weight = torch.zeros(5, 7)
    weight[4, 6], weight[:2, :4], weight[2, 0] = -9, 1, 2
    wanted = torch.zeros(5, 7, dtype=torch.bool)
    wanted[4:, 4:] = wanted[:2, :4] = True
    assert project([weight], 1 / 3, (2, 4))[0].equal(wanted)


def test_allocation_equalises_what_one_more_weight_would_save():
    trials, sizes = [0.0125, 0.05, 0.1, 0.2, 0.4], {"a": 1000, "b": 4000, "c": 1000}
    scales = {"a": 1.0, "b": 1.0, "c": 9.0}

    def damage(key, density):
        return scales[key] * (1 - density) ** 3 / density

    found = allocate({key: [damage(key, each) for each in trials] for key in sizes}, sizes, trials, 0.1, 1.0)
    assert sum(found[key] * sizes[key] for key in sizes) == pytest.approx(600)
    slopes = [(damage(key, found[key]) - damage(key, found[key] + 1e-6)) / sizes[key] for key in sizes]
    assert max(slopes) < 1.1 * min(slopes)
