import copy
import tempfile

import pytest
import torch
from torch import nn

import sparsecl_kernels as sk
from sparsecl_kernels.compress import one_shot, spilling

from ..models.support import HUGGING_FACE, convnet, hugging_face, swapped

pytestmark = pytest.mark.filterwarnings("ignore:sparsify_ skipped")


def deep():
    return nn.Sequential(
        *(each for _ in range(3) for each in (nn.Linear(24, 24), nn.Tanh())), nn.Linear(24, 3)
    )


def rows(count=4):
    """Near a subspace, as real activations are."""
    mixing = torch.randn(5, 24, generator=torch.Generator().manual_seed(1))
    return [torch.randn(64, 5) @ mixing + 0.1 * torch.randn(64, 24) + 1 for _ in range(count)]


def error(dense, density, test, **options):
    return sk.compare(sk.sparsify_(copy.deepcopy(dense), density, **options), dense, test).relative_error


def same_state(model, state):
    return model.state_dict().keys() == state.keys() and all(
        map(torch.equal, model.state_dict().values(), state.values())
    )


@pytest.mark.parametrize("structure", [None, "2:4", (2, 4)])
@pytest.mark.parametrize("scope", ["layer", "global"])
def test_data_keep_far_more_of_the_output_than_magnitudes_do(structure, scope):
    dense = deep()
    options = {"structure": structure, "scope": scope, "filter_fn": lambda _, name: name != "6"}
    models = [sk.sparsify_(copy.deepcopy(dense), 0.25, data=data, **options) for data in (iter(rows()), None)]
    ours, magnitudes = (sk.compare(model, dense, rows()).relative_error for model in models)
    assert ours < 0.5 * magnitudes
    for model in models:
        masks = torch.stack([layer.pattern.to_mask() for layer in model[:6:2]])
        assert float(masks.float().mean()) == pytest.approx(0.25, abs=0.005)
        if structure == "2:4":
            assert masks.view(-1, 4).sum(1).max() == 2
        elif structure:
            assert model[0].block == structure
            assert set(masks.view(3, 12, 2, 6, 4).sum((2, 4)).unique().tolist()) == {0, 8}


def test_the_head_stays_dense_unless_it_is_named():
    assert swapped(sk.sparsify_(deep(), 0.5, data=rows())) == ["0", "2", "4"]
    for data in rows(), None:
        model = sk.sparsify_(deep(), {"2": 0.25, "6": 0.5}, data=data)
        assert {name: model.get_submodule(name).density for name in swapped(model)} == {"2": 0.25, "6": 0.5}


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.loud, self.quiet = nn.Linear(24, 24), nn.Linear(24, 24)

    def forward(self, x):
        return self.loud(x) + 0.05 * self.quiet(x)


def test_global_scope_spends_weights_where_the_output_depends_on_them():
    dense, data = Branches(), [torch.randn(400, 24)]
    model = sk.sparsify_(copy.deepcopy(dense), 0.3, data=data, scope="global")
    assert model.loud.density > 0.5
    assert model.loud.density + model.quiet.density == pytest.approx(0.6, abs=0.005)
    assert sk.compare(model, dense, data).relative_error < 0.7 * error(dense, 0.3, data, data=data)


@pytest.mark.parametrize("to", ["sparse", "masked"])
def test_convolutions_of_any_geometry_and_their_norms(to):
    dense = convnet()[:3].eval()
    dense[1].running_mean.normal_(), dense[1].running_var.uniform_(0.5, 2)
    data = [torch.randn(16, 1, 10, 10) + 0.3 * torch.randn(16, 4, 10, 10) + 1 for _ in range(3)]
    assert error(dense, 1.0, data, data=data, to=to) < 1e-3
    assert error(dense, 0.3, data, data=data, to=to) < 0.6 * error(dense, 0.3, data)
    model = sk.sparsify_(copy.deepcopy(dense), 0.3, data=data, to=to)
    got, wanted = (torch.std_mean(each[:2](torch.cat(data)), (0, 2, 3)) for each in (model, dense))
    torch.testing.assert_close(got, wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:sparsify_ had")
@pytest.mark.parametrize("name", HUGGING_FACE)
def test_hugging_face_models(name):
    build, inputs = hugging_face(name)
    dense = build()
    assert error(dense, 0.3, [inputs], data=[inputs]) < 0.8 * error(dense, 0.3, [inputs])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(24, 2, 32, batch_first=True), 2)

    def forward(self, x, attention_mask):
        return self.body(x, src_key_padding_mask=attention_mask == 0)


@pytest.mark.filterwarnings("ignore:sparsify_")
def test_padding_counts_for_nothing():
    dense, x = Encoder(), torch.randn(12, 10, 24)
    mask = (torch.arange(10) < torch.randint(4, 11, (12, 1))).long()
    states = []
    for filler in 0, 50:
        torch.manual_seed(0)
        data = [{"x": x.masked_fill(mask[..., None] == 0, filler), "attention_mask": mask}]
        states.append(sk.densify_(sk.sparsify_(copy.deepcopy(dense), 0.4, data=data)).state_dict())
    assert states[0]["body.layers.1.linear2.weight"].count_nonzero() == round(0.4 * 24 * 32)
    torch.testing.assert_close(*states)


def test_the_number_of_passes_does_not_grow_with_depth():
    passes = []
    for depth in 2, 8:
        model, calls = nn.Sequential(nn.Tanh(), *(nn.Linear(24, 24) for _ in range(depth))), []
        model[0].register_forward_hook(lambda *_, calls=calls: calls.append(1))
        sk.sparsify_(model, 0.5, data=rows(2))
        passes.append(len(calls))
    assert passes[0] == passes[1]


class Residual(nn.Module):
    """Writes in place to a tensor that it holds a view of."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(24, 24) for _ in range(3))

    def forward(self, x):
        x = x * 1
        half = x[:, :12]
        for layer in self.layers:
            with torch.autocast("cpu", enabled=False):
                update = layer(x.tanh())
            half += update[:, 12:]
            x += update
        return x


def test_activations_that_wait_on_disk_give_the_same_model(monkeypatch, tmp_path):
    dense, data, written = Residual(), rows(), []
    torch.manual_seed(0)
    wanted = sk.sparsify_(copy.deepcopy(dense), 0.3, data=data).state_dict()
    monkeypatch.setattr(one_shot, "_LEAST_ROOM", 0)
    monkeypatch.setattr(spilling, "_SMALLEST_SPILLED", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    spill = spilling.Activations.spill
    monkeypatch.setattr(
        spilling.Activations, "spill", lambda self: written.append(self.nbytes()) or spill(self)
    )
    torch.manual_seed(0)
    assert same_state(sk.sparsify_(dense, 0.3, data=data), wanted)
    assert max(written) >= 2 * data[0].nbytes
    assert not list(tmp_path.iterdir())


def test_a_models_own_modes_do_not_leak_and_the_callers_do_no_harm():
    dense, data = Residual(), rows()
    with torch.autocast("cpu"), torch.inference_mode():
        model = sk.sparsify_(copy.deepcopy(dense), 0.3, data=data)
        assert torch.is_autocast_enabled("cpu")
    assert model.training
    assert sk.compare(model, dense, data).relative_error < 0.6 * error(dense, 0.3, data)


class Awkward(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.layers = habit, nn.ModuleList(nn.Linear(24, 24) for _ in range(3))

    def forward(self, x):
        first, second, third = self.layers
        if self.habit == "shares":
            return third(second(first(second(first(x).tanh()).tanh() + 2).tanh()))
        if self.habit == "stashes":
            self.stash = x.tanh()
            return third(second(first(x).tanh()) + self.stash)
        x = first(x)
        chosen, out = x[:, 0] > x[:, 0].median(), torch.zeros_like(x)
        out[chosen], out[~chosen] = second(x[chosen]), third(x[~chosen])
        return out


@pytest.mark.parametrize("habit", ["shares", "stashes", "routes"])
def test_models_that_share_layers_keep_state_or_route(habit):
    dense, data = Awkward(habit), rows(8)
    assert error(dense, 0.4, data, data=data) < 0.6 * error(dense, 0.4, data)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes(dtype):
    dense, data = deep().to(dtype), [x.to(dtype) for x in rows()]
    assert error(dense, 0.3, data, data=data) < 0.5 * error(dense, 0.3, data)


@pytest.mark.parametrize("to", ["sparse", "masked"])
@pytest.mark.parametrize("structure", [None, (1, 4)])
def test_pruned_layers_only_lose_weights_and_keep_their_parameters(to, structure):
    model = deep()
    parameters = set(model.parameters())
    before = sk.sparsify_(model, 0.5, data=rows(), to=to)[0].weight != 0
    after = sk.sparsify_(model, 0.25, data=rows(), structure=structure)[0].weight != 0
    assert 0 < after.sum() <= 144
    assert not (after & ~before).any()
    assert set(model.parameters()) == parameters


def test_too_little_data_and_unused_layers_are_named():
    model = Branches()
    model.spare = nn.Linear(24, 24)
    with pytest.warns(UserWarning, match="fewer rows.*loud, quiet, spare"):
        sk.sparsify_(model, 0.5, data=[torch.randn(3, 24)])
    assert model.spare.density == 0.5


@pytest.mark.parametrize(
    ("density", "options", "error", "message"),
    [
        (0.5, {"data": []}, ValueError, "at least one batch"),
        (0.5, {"data": torch.ones(9, 24)}, TypeError, "in a list"),
        (0.5, {"data": ["some text"]}, TypeError, "each batch"),
        (0.5, {"data": [torch.ones(9, 24), torch.ones(9, 24) / 0]}, ValueError, "not finite"),
        (0.5, {"data": [torch.ones(9, 24), torch.ones(9, 5), torch.ones(9, 24)]}, RuntimeError, "shapes"),
        (None, {"data": [torch.ones(9, 24)]}, ValueError, "density"),
        (None, {"structure": "2:4"}, ValueError, "density"),
        (0.6, {"structure": "2:4"}, ValueError, "at most 0.5"),
        (0.5, {"structure": "1x4"}, ValueError, "structure"),
        ({"1": 0.5}, {}, ValueError, "'1'"),
        ({"0": 2}, {}, ValueError, "between 0 and 1"),
        ({"0": 0.5}, {"scope": "global"}, ValueError, "global"),
    ],
)
def test_a_failure_changes_nothing(density, options, error, message):
    model = deep()
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        sk.sparsify_(model, density, **options)
    assert same_state(model, state)
    assert not any("forward" in vars(each) or not each.training for each in model.modules())
    assert torch.is_grad_enabled()
