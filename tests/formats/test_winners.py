import pytest
import torch
from torch.utils._pytree import tree_map

from sparsecl_kernels import Winners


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
