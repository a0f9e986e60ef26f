import weakref

import pytest
import torch

from sparsecl_kernels.runtime.plans import forget_plans, plan_for, plans_of


def scaled_sum(first, second, scale):
    return (first + second) * scale


@pytest.fixture
def indices():
    return torch.arange(4), torch.ones(4, dtype=torch.int64)


def test_a_plan_is_built_once_for_each_setting(indices):
    doubled, tripled = plan_for(indices, scaled_sum, 2), plan_for(indices, scaled_sum, 3)
    assert (doubled.tolist(), tripled.tolist()) == ([2, 4, 6, 8], [3, 6, 9, 12])
    assert plan_for(indices, scaled_sum, 2) is doubled
    assert len(plans_of(indices[0])) == 2


def test_new_tensors_over_the_same_memory_share_a_plan(indices):
    aliases = tuple(index.detach() for index in indices)
    assert plan_for(indices, scaled_sum, 1) is plan_for(aliases, scaled_sum, 1)


@pytest.mark.parametrize("written", [0, 1])
def test_a_write_to_any_index_drops_the_plan(indices, written):
    plan_for(indices, scaled_sum, 1)
    indices[written].add_(10)
    assert plan_for(indices, scaled_sum, 1).tolist() == [11, 12, 13, 14]


def test_a_shorter_view_gets_its_own_plan(indices):
    plan_for(indices, scaled_sum, 1)
    assert plan_for(tuple(index[:2] for index in indices), scaled_sum, 1).tolist() == [1, 2]


def test_forgetting_covers_writes_that_torch_does_not_count(indices):
    plan_for(indices, scaled_sum, 1)
    indices[0].data.zero_()
    forget_plans(indices[0])
    assert plan_for(indices, scaled_sum, 1).tolist() == [1, 1, 1, 1]


def test_a_plan_is_freed_with_its_first_index():
    indices = [torch.arange(4), torch.arange(4)]
    plan = weakref.ref(plan_for(tuple(indices), scaled_sum, 1))
    assert plan() is not None
    del indices[0]
    assert plan() is None


def test_a_plan_never_passes_to_the_next_tensor_at_its_address():
    first, moved = torch.zeros(999), []
    for number in range(20):
        index = torch.full((999,), float(number))
        assert (
            plan_for((index, first), scaled_sum, 1)[0] == plan_for((first, index), scaled_sum, 1)[0] == number
        )
        moved.append(index.share_memory_())  # which frees the old memory and keeps the storage


def test_inference_tensors_have_plans():
    with torch.inference_mode():
        indices = torch.arange(3), torch.arange(3)
        assert plan_for(indices, scaled_sum, 1) is plan_for(indices, scaled_sum, 1)


def test_empty_indices_never_share_a_plan():
    empty = torch.arange(0)
    sizes = [plan_for((empty, torch.arange(size)), lambda _, other: len(other)) for size in (2, 3)]
    assert sizes == [2, 3]
