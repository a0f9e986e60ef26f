import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsecl_kernels import Pattern
from sparsecl_kernels.formats.random_pattern import random_pattern
from tests.ops.test_sparse import blocks, densities, random_mask, sides
from tests.support import seeds

CPU = torch.device("cpu")


@given(sides, sides, densities, blocks, st.booleans(), st.sampled_from([torch.int32, torch.int64]), seeds)
def test_round_trips(rows, columns, density, block, skewed, index_dtype, seed):
    torch.manual_seed(seed)
    mask = random_mask(rows, columns, density, block, skewed)
    crow = torch.cat([torch.zeros(1), mask.sum(1).cumsum(0)]).to(index_dtype)
    from_csr = Pattern.from_csr(crow, mask.nonzero()[:, 1].to(index_dtype), (rows, columns), block)
    for pattern in Pattern.from_mask(mask, block), from_csr:
        assert (pattern.shape, pattern.nnz, pattern.block) == (mask.shape, mask.sum(), block)
        assert pattern.to_mask().equal(mask)
        assert pattern.indices().equal(mask.nonzero().T)


@pytest.mark.parametrize(("columns", "dtype"), [(32768, torch.int16), (32769, torch.int32)])
def test_the_last_column_fits_its_dtype(columns, dtype):
    pattern = Pattern.from_csr(torch.tensor([0, 1]), torch.tensor([columns - 1]), (1, columns))
    assert (pattern.crow.dtype, pattern.col.dtype) == (torch.int32, dtype)
    assert pattern.indices().tolist() == [[0], [columns - 1]]


def test_copies_its_inputs():
    crow, col = torch.tensor([0, 1], dtype=torch.int32), torch.tensor([2], dtype=torch.int32)
    pattern = Pattern.from_csr(crow, col, (1, 40000))
    crow.zero_(), col.zero_()
    assert pattern.indices().tolist() == [[0], [2]]


@pytest.mark.parametrize(
    ("crow", "col", "message"),
    [
        ([0, 1], [0], "crow must have 3 elements"),
        ([1, 1, 1], [0], "crow must run from 0"),
        ([0, 1, 3], [0, 1], "crow must run from 0"),
        ([0, 5, 2], [0, 1], "never decrease"),
        ([0, 1, 2], [0, 4], "between 0 and 3; got 4"),
        ([0, 1, 2], [0, 65536], "between 0 and 3; got 65536"),
        ([0, 1, 2], [-1, 0], "between 0 and 3; got -1"),
        ([0, 0, 2], [1, 1], "row 1 is not"),
        ([0, 2, 2], [2, 1], "row 0 is not"),
    ],
)
def test_bad_indices(crow, col, message):
    with pytest.raises(ValueError, match=message):
        Pattern.from_csr(torch.tensor(crow), torch.tensor(col), (2, 4))


def test_bad_types():
    with pytest.raises(TypeError, match="mask must be a bool"):
        Pattern.from_mask(torch.ones(2, 2))
    with pytest.raises(ValueError, match="2 dimensions"):
        Pattern.from_mask(torch.ones(2, dtype=torch.bool))
    with pytest.raises(TypeError, match="col must be int16"):
        Pattern.from_csr(torch.tensor([0, 1]), torch.tensor([0.0]), (1, 1))
    with pytest.raises(ValueError, match="block must be"):
        Pattern.from_mask(torch.ones(2, 2, dtype=torch.bool), block=2)


@given(st.integers(0, 8), st.integers(0, 9), seeds)
def test_a_block_with_an_entry_moved_is_refused(row, column, seed):
    torch.manual_seed(seed)
    mask = random_mask(9, 10, 0.5, (3, 4))
    mask[row, column] ^= True
    if seed % 2:  # and another, which may restore the count
        mask[(row + 4) % 9, column] ^= True
    with pytest.raises(ValueError, match="full or empty"):
        Pattern.from_mask(mask, (3, 4))


@given(sides, st.sampled_from([0, 1, 17, 64, 301]), densities, blocks, seeds)
def test_random_patterns(rows, columns, density, block, seed):
    torch.manual_seed(seed)
    pattern = random_pattern((rows, columns), density, block, CPU)
    mask = Pattern.from_csr(pattern.crow, pattern.col, (rows, columns), block).to_mask()
    corners = mask[:, :: (block or (1, 1))[1]]
    across = corners.shape[1]
    assert (corners.sum(1) == min(across, max(1, round(density * across)))).all()
    assert random_pattern((rows, columns), density, block, torch.device("meta")).nnz == pattern.nnz


@pytest.mark.parametrize(("density", "block"), [(0.1, None), (0.5, None), (0.2, (1, 7))])
def test_every_column_is_as_likely(density, block):
    share = random_pattern((8000, 100), density, block, CPU).to_mask().float().mean(0)
    assert (share - density).abs().max() < 0.03
