import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsecl_kernels import BitMask
from sparsecl_kernels.runtime.bits import count_bits, pack_bits, unpack_bits

from ..support import layouts, relaid, seeds

shapes = st.sampled_from([(), (0,), (1,), (31,), (32,), (33,), (3, 0, 2), (5, 13), (2, 3, 64), (1000,)])


@given(shapes, layouts, seeds, st.sampled_from([0, 0.3, 1]))
def test_a_mask_round_trips_at_one_bit_an_element(shape, layout, seed, density):
    torch.manual_seed(seed)
    flags = relaid(torch.rand(shape) < density, layout)
    mask = BitMask.from_bool(flags)
    assert mask.shape == shape
    assert torch.equal(mask.to_bool(), flags)
    assert mask.count() == flags.sum()
    assert mask.nbytes == (flags.numel() + 31) // 32 * 4


def test_words_hold_the_lowest_bit_first():
    flags = torch.zeros(2, 20, dtype=torch.bool)
    flags.view(-1)[[0, 3, 31, 33]] = True
    assert BitMask.from_bool(flags).words.tolist() == [9 - 2**31, 2]


@pytest.mark.parametrize("count", [1, 32, 75])
def test_traced_packing_agrees_with_eager(count):
    flags = torch.rand(3, count) < 0.5
    words = pack_bits(flags)
    assert torch.equal(torch.vmap(pack_bits)(flags), words)
    assert torch.equal(torch.vmap(lambda row: unpack_bits(row, count))(words), flags)


def test_bits_are_counted_in_negative_words_too():
    words = torch.cat([torch.tensor([0, -1, -(2**31), 2**31 - 1]), torch.randint(-(2**31), 2**31, (200,))])
    assert count_bits(words.int()).tolist() == [(word % 2**32).bit_count() for word in words.tolist()]


def test_a_mask_is_independent_of_its_source_and_its_unpacked_copies():
    flags = torch.ones(40, dtype=torch.bool)
    mask = BitMask.from_bool(flags)
    flags.zero_()
    mask.to_bool().zero_()
    assert pickle.loads(pickle.dumps(mask)).count() == 40
    assert mask.to("meta").to_bool().shape == (40,)


def test_bad_input_is_refused():
    with pytest.raises(TypeError, match="mask must be a bool tensor"):
        BitMask.from_bool(torch.ones(3))
    with pytest.raises(TypeError, match="mask must be a tensor"):
        BitMask.from_bool([True])
    with pytest.raises(ValueError, match=r"words must be int32 of shape \(2,\)"):
        BitMask(torch.zeros(1, dtype=torch.int32), (33,))
