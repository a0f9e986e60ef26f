import copy

import pytest
import scipy.sparse
import torch
from torch import nn
from torch.nn.functional import linear
from torch.nn.utils import prune
from torch.testing import assert_close

from sparsecl_kernels import BitMask
from sparsecl_kernels.nn import SparseLinear


def test_from_dense_and_back(device):
    dense, x = nn.Linear(11, 6, device=device), torch.randn(3, 11, device=device)
    mask = torch.rand(6, 11, device=device) < 0.4
    for given in mask, BitMask.from_bool(mask):
        layer = SparseLinear.from_dense(dense, given)
        assert layer.values.equal(dense.weight[mask])
        assert_close(layer(x), linear(x, dense.weight * mask, dense.bias))
    again = layer.to_dense()
    assert type(again) is nn.Linear
    assert again.weight.equal(dense.weight * mask)
    assert SparseLinear.from_dense(again).pattern.to_mask().equal(mask)
    assert len({each.bias.data_ptr() for each in (dense, layer, again)}) == 3


def test_from_dense_keeps_frozen_weights_frozen_and_draws_nothing():
    dense = nn.Linear(4, 3, bias=False).requires_grad_(False).eval()
    before = torch.get_rng_state()
    layer = SparseLinear.from_dense(dense)
    assert (layer.values.requires_grad, layer.bias, layer.training) == (False, None, False)
    assert not layer.to_dense().weight.requires_grad
    assert torch.get_rng_state().equal(before)


def test_from_dense_reads_a_pruned_layers_latest_weights():
    dense = prune.l1_unstructured(nn.Linear(8, 4), "weight", 0.5)
    dense.weight_orig.data.mul_(2)
    assert SparseLinear.from_dense(dense).weight.equal(dense.weight_orig * dense.weight_mask)


def test_from_dense_keeps_each_block_that_holds_a_weight():
    dense = nn.Linear(6, 3)
    dense.weight.data.zero_()[2, 1] = 1
    layer = SparseLinear.from_dense(dense, block=(2, 4))
    assert layer.pattern.indices().tolist() == [[2] * 4, [0, 1, 2, 3]]
    assert layer.weight.equal(dense.weight)


def test_gradients_flow_through_weight():
    layer = SparseLinear(9, 5, density=0.4)
    scale = torch.randn(5, 9)
    (layer.weight * scale).sum().backward()
    assert layer.values.grad.equal(scale[layer.pattern.to_mask()])


def test_initial_outputs_have_the_scale_of_a_dense_layers():
    x = torch.randn(64, 1000)
    ratio = SparseLinear(1000, 300, False, density=0.05)(x).std() / nn.Linear(1000, 300, False)(x).std()
    assert 0.9 < ratio < 1.1


@pytest.mark.parametrize("assign", [False, True])
def test_loads_another_pattern(device, assign):
    source = SparseLinear(12, 8, density=0.5, block=(2, 4), device=device)
    layer, x = SparseLinear(12, 8, density=0.1, device=device), torch.randn(20, 12, device=device)
    values, old, mask = layer.values, layer.pattern, layer.pattern.to_mask()
    earlier_loss = layer(x).sum()
    earlier_loss.backward()
    layer.load_state_dict(source.state_dict(), assign=assign)
    assert assign or layer.values is values
    assert layer.pattern.block == (2, 4)
    assert old.to_mask().equal(mask)
    for each in layer, source:
        each(x).square().sum().backward()
    assert layer.values.grad.equal(source.values.grad)


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("col", lambda col: col.int() + 65536, "col must be between"),
        ("col", lambda col: col.flip(0), "strictly ascending"),
        ("crow", lambda crow: crow[:-1], "crow must have"),
        ("values", lambda values: values[1:], "values must have shape"),
        ("geometry", lambda geometry: geometry + torch.tensor([0, 1, 0, 0]), "geometry must be"),
        ("geometry", lambda geometry: geometry + torch.tensor([0, 0, 3, 3]), "full or empty"),
    ],
)
def test_a_damaged_state_dict_changes_nothing(key, spoil, message):
    layer, state = SparseLinear(12, 8, density=0.25), SparseLinear(12, 8, density=0.5).state_dict()
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=message):
        layer.load_state_dict({**state, key: spoil(state[key])})
    assert_close(layer.state_dict(), before)


def test_values_never_load_without_their_pattern():
    layer = SparseLinear(12, 8, density=0.25)
    with pytest.raises(ValueError, match="load together"):
        layer.load_state_dict({"values": torch.zeros(24)}, strict=False)


def test_reset_parameters_draws_a_pattern_only_where_there_is_none():
    layer = SparseLinear(40, 30, density=0.2, block=(4, 3), device="meta").to_empty(device="cpu")
    torch.manual_seed(1)
    layer.reset_parameters()
    torch.manual_seed(1)
    assert_close(layer.state_dict(), SparseLinear(40, 30, density=0.2, block=(4, 3)).state_dict())
    mask, values = layer.pattern.to_mask(), layer.values.clone()
    layer.reset_parameters()
    assert layer.pattern.to_mask().equal(mask)
    assert not layer.values.equal(values)


def test_casts_spare_the_indices():
    layer = SparseLinear(3000, 4, density=0.1)
    mask = layer.pattern.to_mask()
    assert layer.type(torch.bfloat16).values.dtype is torch.bfloat16
    assert layer.pattern.to_mask().equal(mask)


@pytest.mark.parametrize("dropped", [2, 3, 7])
@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda parameters: torch.optim.Adam(parameters, 0.1),
        lambda parameters: torch.optim.AdamW(parameters, 0.1, fused=True),
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    ],
)
def test_rewiring_trains_like_a_masked_dense_layer(make_optimizer, dropped):
    layer, x = SparseLinear(10, 6, False, density=0.4), torch.randn(20, 10)
    weight, mask = nn.Parameter(layer.weight.detach()), layer.pattern.to_mask()
    ours, theirs = make_optimizer(layer.parameters()), make_optimizer([weight])
    for _ in range(3):
        for optimizer, out in (ours, layer(x)), (theirs, linear(x, weight * mask)):
            optimizer.zero_grad()
            out.sin().sum().backward()
            optimizer.step()
        assert_close(layer.weight, weight.detach())

        keep = torch.randperm(layer.pattern.nnz) >= dropped
        grow = (~mask).nonzero()[torch.randperm(int((~mask).sum()))[:3]].T
        layer.rewire_(keep, grow, ours)
        mask = mask.masked_scatter(mask, keep)
        for each in (
            weight.data,
            weight.grad,
            *(state for state in theirs.state[weight].values() if state.dim()),
        ):
            each.mul_(mask)
        mask[tuple(grow)] = True
        assert layer.pattern.to_mask().equal(mask)
        assert_close(layer.values.grad, weight.grad[mask])


def test_rewiring_a_compiled_layer():
    layer, x = SparseLinear(10, 6, density=0.4), torch.randn(3, 10)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        compiled(x).sum().backward()
        layer.rewire_(torch.arange(layer.pattern.nnz) > 1)
        assert_close(compiled(x), layer.to_dense()(x))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"keep": torch.ones(3, dtype=torch.bool)}, ValueError, "keep must have shape"),
        ({"keep": torch.ones(4)}, TypeError, "keep must be a bool"),
        ({"keep": torch.tensor([True, True, True, False])}, ValueError, "full or empty"),
        ({"grow": torch.tensor([[0], [0]])}, ValueError, r"\(0, 0\) is not one"),
        ({"grow": torch.tensor([[0, 0], [3, 3]])}, ValueError, r"\(0, 3\) is not one"),
        ({"grow": torch.tensor([[0], [4]])}, IndexError, "grow must lie inside"),
        ({"grow": torch.tensor([[-1], [3]])}, IndexError, "grow must lie inside"),
        ({"grow": torch.tensor([0, 3])}, ValueError, "grow must have shape"),
    ],
)
def test_bad_rewiring_changes_nothing(arguments, error, message):
    layer = SparseLinear.from_dense(nn.Linear(4, 2), (torch.arange(4) < 2).expand(2, 4), block=(2, 2))
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(error, match=message):
        layer.rewire_(**arguments)
    assert_close(layer.state_dict(), before)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"density": "0.1"}, TypeError, "density must be a number"),
        ({"density": 1.5}, ValueError, "density must be between"),
        ({"density": float("nan")}, ValueError, "density must be between"),
        ({"density": 0.5, "block": (0, 2)}, ValueError, "block must be between"),
        ({"density": 0.5, "dtype": torch.int32}, TypeError, "dtype must be float32"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        SparseLinear(4, 4, **arguments)


def test_a_layer_loaded_and_rewired_under_inference_mode_still_trains():
    layer, other = SparseLinear(8, 4, density=0.5), SparseLinear(8, 4, density=0.75)
    for change in lambda: layer.load_state_dict(other.state_dict()), lambda: layer.rewire_(layer.values > 0):
        with torch.inference_mode():
            change()
        layer.zero_grad()
        layer(torch.ones(8)).sum().backward()
        assert layer.values.grad.eq(1).all()


def test_from_dense_names_a_weight_that_it_cannot_read():
    with pytest.raises(ValueError, match="meta device"):
        SparseLinear.from_dense(nn.Linear(3, 3, device="meta"))
    with pytest.raises(TypeError, match="weight must be float32"):
        SparseLinear.from_dense(nn.Linear(3, 3, dtype=torch.complex64))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_from_sparse_takes_every_layout_of_torch_and_scipy():
    dense, bias, x = torch.randn(6, 8) * (torch.rand(6, 8) < 0.3), torch.randn(6), torch.randn(5, 8)
    listed = dense.to_sparse()
    twice = torch.sparse_coo_tensor(
        listed.indices().repeat(1, 2).flip(1), listed.values().repeat(2).flip(0) / 2, (6, 8)
    )
    blocked = dense.to_sparse_bsr((2, 4))
    ours = [listed, twice, dense.to_sparse_csr(), dense.to_sparse_csc(), blocked, dense.to_sparse_bsc((3, 2))]
    formats = "csr", "csc", "coo", "bsr", "dia", "lil", "dok"
    for matrix in *ours, *(scipy.sparse.csr_array(dense.numpy()).asformat(each) for each in formats):
        torch.testing.assert_close(SparseLinear.from_sparse(matrix, bias)(x), x @ dense.T + bias)
    assert SparseLinear.from_sparse(blocked).block == (2, 4)
    assert SparseLinear.from_sparse(twice).values.equal(listed.values())


def test_from_sparse_makes_no_dense_matrix_and_shares_no_memory():
    matrix = scipy.sparse.coo_array(([1, 2], ([0, 999_999], [999_999, 3])), shape=(10**6, 10**6))
    layer = SparseLinear.from_sparse(matrix)
    matrix.data *= 0
    assert layer(torch.ones(10**6))[[0, 1, -1]].tolist() == [1, 0, 2]
