import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsecl_kernels import MaskStack
from sparsecl_kernels.functional import multitask_linear
from sparsecl_kernels.ops.multitask.costs import Kernel
from sparsecl_kernels.ops.routing import forcing

from ..support import assert_rounded, dtypes, exact, layouts, relaid, seeds


def by_floats(x, weight, masks, tasks, bias):
    out = torch.einsum("s...i,soi->s...o", x, weight.where(masks[tasks], 0))
    return out if bias is None else out + bias


@settings(max_examples=12)
@given(
    st.sampled_from([(0,), (1,), (5,), (11,), (3, 2), (2, 7), (2, 0)]),
    st.sampled_from([0, 1, 13, 32, 75]),
    st.sampled_from([0, 1, 6, 9]),
    st.sampled_from([1, 3, 40]),
    st.booleans(),
    dtypes,
    layouts,
    seeds,
)
def test_each_sample_gets_its_own_mask(device, leading, inputs, outputs, count, biased, dtype, layout, seed):
    torch.manual_seed(seed)
    x, weight, bias = (
        torch.randn(shape).to(dtype) for shape in [(*leading, inputs), (outputs, inputs), outputs]
    )
    masks, tasks = torch.rand(count, outputs, inputs) < 0.5, torch.randint(count, leading[:1])
    weight[~masks.any(0)] = torch.nan
    want = by_floats(exact(x), exact(weight), masks, tasks, exact(bias) if biased else None)
    x, weight, tasks, bias = (relaid(each.to(device), layout) for each in (x, weight, tasks, bias))
    got = multitask_linear(x, weight, MaskStack.from_bool(masks.to(device)), tasks, bias if biased else None)
    assert_rounded(got, want)


@pytest.mark.parametrize(("samples", "count"), [(150, 100), (900, 2)])
def test_long_rows_in_several_blocks_and_threads(threaded, samples, count):
    x, weight, masks = torch.randn(samples, 1101), torch.randn(23, 1101), torch.rand(count, 23, 1101) < 0.5
    tasks = torch.randint(count, (samples,), dtype=torch.int32)
    every = torch.einsum("si,toi->sto", exact(x), exact(weight) * masks)
    got = multitask_linear(x, weight, MaskStack.from_bool(masks), tasks)
    assert_rounded(got, every[torch.arange(samples), tasks])


@pytest.mark.parametrize("kernel", Kernel)
@pytest.mark.parametrize("leading", [(37,), (9, 4)])
def test_each_cpu_route_with_its_gradients(threaded, kernel, leading):
    masks, tasks = torch.rand(4, 70, 45) < 0.5, torch.randint(4, leading[:1])
    x, weight, bias = inputs = [
        torch.randn(shape, requires_grad=True) for shape in [(*leading, 45), (70, 45), 70]
    ]
    twins, grad = [exact(each) for each in inputs], torch.randn(*leading, 70)
    with forcing(kernel):
        out = multitask_linear(x, weight, MaskStack.from_bool(masks), tasks, bias)
        got = out, *torch.autograd.grad(out, inputs, grad)
    want = by_floats(*twins[:2], masks, tasks, twins[2])
    for mine, wanted in zip(got, (want, *torch.autograd.grad(want, twins, exact(grad))), strict=True):
        assert_rounded(mine, wanted)


def test_first_and_second_derivatives():
    stack, tasks = MaskStack.from_bool(torch.rand(3, 2, 3) < 0.5), torch.tensor([2, 0, 2])
    operands = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 2, 3), (2, 3), 2]
    ]

    def product(x, weight, bias):
        return multitask_linear(x, weight, stack, tasks, bias)

    assert torch.autograd.gradcheck(product, operands, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, operands, fast_mode=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_on_the_kernels(compiled):
    masks, tasks = torch.rand(3, 5, 20) < 0.5, torch.tensor([2, 0, 2, 1])
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in [(4, 20), (5, 20), 5])
    run = (
        torch.compile(multitask_linear, fullgraph=True, backend="aot_eager") if compiled else multitask_linear
    )
    outs = run(x, weight, MaskStack.from_bool(masks), tasks, bias), by_floats(x, weight, masks, tasks, bias)
    got, want = (torch.autograd.grad(out.relu_().square().sum(), (x, weight, bias)) for out in outs)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("task", [-1, 2])
def test_a_task_with_no_mask_raises_or_on_a_gpu_gives_nan(request, device, task):
    stack = MaskStack.from_bool(torch.ones(2, 3, 4, dtype=torch.bool, device=device))
    arguments = *torch.ones(2, 3, 4, device=device), stack, torch.tensor([0, task, 1], device=device)
    if request.node.callspec.params["device"] == "triton":
        assert multitask_linear(*arguments).isnan().any(1).tolist() == [False, True, False]
    else:
        with pytest.raises(IndexError, match=f"below 2, the number of masks; got {task}"):
            multitask_linear(*arguments)
