import copy

import pytest
import torch
from torch import nn

import sparsecl_kernels as sk
from sparsecl_kernels.profiling import profile as profiling

from ..integration.layers import LAYERS
from .support import convnet, pruned_copy


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(profiling, "_SECONDS_A_LAYER", 0)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.add_module("[b]sparse", sk.nn.SparseLinear(200, 200, density=0.05))
        self.masked = sk.nn.MaskedLinear.from_dense(pruned_copy(nn.Linear(200, 200), 0.5))
        self.pruned = pruned_copy(nn.Linear(200, 200), 0.1)
        self.dense, self.unused = nn.Linear(200, 10), nn.Linear(3, 3)

    def forward(self, x, *, repeats):
        for _ in range(repeats):
            x = self.get_submodule("[b]sparse")(x)
        return self.dense(input=self.pruned(self.masked(x)))


def test_each_layer_is_reported_with_its_density_calls_and_bytes():
    report = sk.profile(Mixed(), torch.randn(4, 200), repeats=3)
    assert [(row.name, row.form, row.density, row.calls) for row in report.layers] == [
        ("[b]sparse", "sparse", 0.05, 3),
        ("masked", "masked", 0.5, 1),
        ("pruned", "pruned", 0.1, 1),
        ("dense", "dense", 1, 1),
        ("unused", "dense", 1, 0),
    ]
    sparse, masked, pruned, dense, _ = report.layers
    assert sparse.dense_nbytes == 201 * 200 * 4
    assert 2000 * 6 < sparse.nbytes < pruned.nbytes < pruned.dense_nbytes < masked.nbytes
    assert dense.seconds == dense.dense_seconds > 0
    lines = str(report).splitlines()
    assert lines[1].split()[:3] == ["[b]sparse", "sparse", "0.050"]
    assert "not called" in lines[5]


def test_the_speed_up_is_the_dense_time_over_ours(monkeypatch):
    def dense_takes_four_times_as_long(contenders, device, budget):
        return {key: [4e-3 if type(key) is nn.Linear else 1e-3] for key in contenders}

    monkeypatch.setattr(profiling, "time_contenders", dense_takes_four_times_as_long)
    report = sk.profile(sk.nn.SparseLinear(8, 8, density=0.5), torch.ones(8))
    assert "1.00 ms 4.00 ms 4.00x" in " ".join(str(report).split())


def test_the_model_is_left_as_it_was_even_when_it_fails():
    model = sk.sparsify_(convnet(), 0.2)
    model[4].eval()
    before = copy.deepcopy(model)
    assert len(sk.profile(model, torch.randn(2, 4, 9, 9)).layers) == 3
    with pytest.raises(ValueError, match="200"):
        sk.profile(model, torch.randn(2, 4, 5, 5))
    assert [each.training for each in model.modules()] == [each.training for each in before.modules()]
    assert not any(each._forward_pre_hooks for each in model.modules())
    torch.testing.assert_close(model.state_dict(), before.state_dict())


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_of_ours_has_a_row(name, monkeypatch):
    def once(contenders, device, budget):
        return {key: [1e-3] for key, run in contenders.items() if [run()]}

    monkeypatch.setattr(profiling, "time_contenders", once)
    model = LAYERS[name].used()
    ours = {each for each, layer in model.named_modules() if type(layer).__name__ in sk.nn.__all__}
    rows = sk.profile(model, torch.randn(LAYERS[name].shape)).layers
    assert {row.name for row in rows} == ours
    assert all(row.calls == 1 and row.nbytes and 0 < row.density <= 1 for row in rows)


def test_a_wide_layer_is_set_against_part_of_its_dense_weight(monkeypatch):
    monkeypatch.setattr(profiling, "_LARGEST_DENSE_BYTES", 4 * 100 * 50)
    winners = sk.functional.select_winners(torch.randn(2, 100), 5)
    (row,) = sk.profile(sk.nn.WideLinear(100, 10_000, fan_out=20), winners).layers
    assert (row.form, row.density, row.extrapolated, row.dense_nbytes) == (
        "WideLinear",
        0.002,
        True,
        4_000_000,
    )
