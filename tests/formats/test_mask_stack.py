import copy
import pickle

import pytest
import torch

from sparsecl_kernels import BitMask, MaskStack
from sparsecl_kernels.functional import superpose


@pytest.mark.parametrize("shape", [(5, 3, 11), (0, 4), (3,), (2, 0), (4, 64)])
def test_masks_come_back_as_they_went_in(shape):
    masks = torch.rand(shape) < 0.5
    stack = MaskStack.from_bool(masks)
    assert len(stack) == shape[0]
    assert torch.equal(stack.to_bool(), masks)
    assert all(torch.equal(got.to_bool(), want) for got, want in zip(stack, masks, strict=True))


def test_indexing_follows_python():
    masks = torch.rand(5, 40) < 0.5
    stack = MaskStack.from_bool(masks)
    assert stack.nbytes == 5 * 8
    assert torch.equal(stack[-2].to_bool(), masks[-2])
    for index in [4, 0, 0, -1], [], slice(1, None, 2), torch.tensor([3, 1]):
        assert torch.equal(stack[index].to_bool(), masks[index])
    for index in 5, -6, [0, 5]:
        with pytest.raises(IndexError, match="out of range for a stack of 5"):
            stack[index]
    with pytest.raises(TypeError, match="index must be an integer"):
        stack[[True, False]]


def test_appending_seldom_copies_and_disturbs_no_other_stack():
    masks = torch.rand(300, 7) < 0.5
    stack, moves = MaskStack.empty((7,)), 0
    for mask in masks:
        before = stack.words.data_ptr()
        stack.append(BitMask.from_bool(mask))
        moves += stack.words.data_ptr() != before
    assert moves < 25
    for other in stack.to("cpu"), copy.copy(stack), copy.deepcopy(stack), pickle.loads(pickle.dumps(stack)):
        other.append(BitMask.from_bool(masks[0]))
        assert torch.equal(other.to_bool(), torch.cat([masks, masks[:1]]))
    assert torch.equal(stack.to_bool(), masks)


def test_appending_spares_a_graph_in_flight_and_works_in_any_mode():
    stack, ones = MaskStack.empty((3,)), BitMask.from_bool(torch.ones(3, dtype=torch.bool))
    with torch.inference_mode():
        for _ in range(5):
            stack.append(ones)
    alpha = torch.ones(5, requires_grad=True)
    mixed = superpose(torch.ones(3), stack, alpha)
    stack.append(ones)
    mixed.sum().backward()
    assert alpha.grad.tolist() == [3] * 5


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="masks must be a bool tensor"):
        MaskStack.from_bool(torch.ones(2, 3))
    with pytest.raises(ValueError, match=r"words must be int32 of shape \(masks, 2\)"):
        MaskStack(torch.zeros(3, 1, dtype=torch.int32), (40,))
    with pytest.raises(ValueError, match=r"the stack's shape \(2, 3\); got \(3, 2\)"):
        MaskStack.empty((2, 3)).append(BitMask.from_bool(torch.ones(3, 2, dtype=torch.bool)))
    with pytest.raises(TypeError, match="mask must be a BitMask"):
        MaskStack.empty((2,)).append(torch.ones(2, dtype=torch.bool))
