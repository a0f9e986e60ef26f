import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from sparsecl_kernels import RaggedWinners, Winners


def example():
    return Winners(torch.tensor([[1.0, 2, 4], [0, -3, 5]]), torch.tensor([[3, 0, 3], [1, 2, 0]]), 5)


def test_repeated_positions_add_up():
    assert example().to_dense().tolist() == [[2, 0, 0, 5, 0], [5, 0, -3, 0, 0]]


def test_counts_leave_out_zeros():
    assert example().counts().tolist() == [2, 0, 1, 2, 0]


def test_no_rows_or_no_winners():
    for shape in (0, 2), (3, 0):
        winners = Winners(torch.empty(shape), torch.empty(shape, dtype=torch.int64), 4)
        assert torch.equal(winners.to_dense(), torch.zeros(shape[0], 4))
        assert winners.counts().tolist() == [0] * 4


def test_gradients_reach_the_values():
    winners = example()
    winners.values.requires_grad_()
    winners.to_dense().backward(torch.arange(10.0).view(2, 5))
    assert winners.values.grad.tolist() == [[3, 0, 3], [6, 7, 5]]


def test_it_is_a_pytree():
    second = tree_map(lambda tensor: tensor[1], example())
    assert second.to_dense().tolist() == [5, 0, -3, 0, 0]
    assert torch.equal(torch.vmap(Winners.to_dense)(example()), example().to_dense())


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_out_of_range_raises_or_gives_nan(index):
    winners = Winners(torch.ones(1), torch.tensor([index]), 5)
    for method in winners.to_dense, winners.counts:
        with pytest.raises(IndexError, match=f"below the width, 5; got {index}"):
            method()
    assert torch.compile(winners.to_dense, backend="eager", fullgraph=True)().isnan().any()


def test_bad_input_is_refused():
    with pytest.raises(TypeError, match="indices must be int64"):
        Winners(torch.ones(2), torch.zeros(2, dtype=torch.int32), 4)
    with pytest.raises(ValueError, match="one shape"):
        Winners(torch.ones(2), torch.zeros(3, dtype=torch.int64), 4)
    with pytest.raises(ValueError, match="width must be at least 0"):
        Winners(torch.ones(2), torch.zeros(2, dtype=torch.int64), -1)


every_kind = pytest.mark.parametrize("kind", [Winners, RaggedWinners])


def mostly_zero(*shape):
    return torch.randn(shape) * (torch.rand(shape) < 0.4)


@every_kind
@pytest.mark.parametrize("shape", [(7,), (0, 7), (3, 0), (2, 3, 7)])
def test_from_dense_keeps_all_that_is_not_zero(kind, shape):
    dense = mostly_zero(*shape)
    dense[..., :1, None][:1] = torch.nan
    winners = kind.from_dense(dense.requires_grad_())
    torch.testing.assert_close(winners.to_dense(), dense, rtol=0, atol=0, equal_nan=True)
    assert winners.counts().equal((dense != 0)[None].flatten(0, -2).sum(0))
    assert torch.autograd.grad(winners.values.sum(), dense)[0][dense != 0].eq(1).all()


@every_kind
def test_indexing_chooses_rows_as_a_tensor_does(kind):
    dense, at = mostly_zero(4, 3, 7), np.s_
    winners, flags = kind.from_dense(dense), torch.rand(4, 3) < 0.5
    keys = [1, -1, at[1:], at[:0], at[::2, 1], at[..., 2, :], at[0, 1, :], at[1, ...], None, [3, 0, 3], flags]
    for key in [*keys, (torch.tensor([1, 2]), torch.tensor([0, 2])), flags.numpy(), at[:, None]]:
        assert winners[key].to_dense().equal(dense[key]), key
    assert len(winners) == len(list(winners)) == 4
    for key in at[..., 0], at[0, 0, 0], at[:, :, :2], at[..., None], dense > 0, at[flags, 0], 4:
        with pytest.raises(IndexError):
            winners[key]


@every_kind
def test_detach_and_to(kind):
    winners = kind.from_dense(dense := mostly_zero(3, 7).requires_grad_())
    assert not winners.detach().values.requires_grad
    for moved in winners.to(torch.float64), winners.to(dtype=torch.float64), winners.to("cpu", torch.float64):
        assert moved.values.requires_grad
        torch.testing.assert_close(moved.to_dense(), dense.double())
    assert all(each.is_meta for each in tree_leaves(winners.to(device="meta")))


def test_ragged_winners_are_padded_to_their_longest_row():
    dense = mostly_zero(2, 5, 30)
    padded = RaggedWinners.from_dense(dense).padded()
    assert padded.values.shape == (2, 5, (dense != 0).sum(-1).max())
    assert padded.to_dense().equal(dense)
