import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

from sparsecl_kernels import BitMask, MaskStack
from sparsecl_kernels.functional import masked_sums, stacked_linear, supermask, supermask_linear, superpose
from sparsecl_kernels.ops.supermask import costs, cpu, scored_linear
from sparsecl_kernels.ops.supermask.costs import Kernel

from ..support import DTYPES, assert_rounded, dtypes, exact, layouts, relaid, saved_bytes, seeds

shapes = st.sampled_from([(), (0,), (1,), (3, 0, 2), (17,), (5, 51), (256,), (2, 3, 129), (1100,)])
task_counts = st.sampled_from([0, 1, 3, 16, 33, 50])
widths = st.sampled_from([0, 1, 7, 32, 40, 100, 531])


def drawn(shape, dtype, layout, device):
    return relaid(torch.randn(shape).to(device, dtype), layout).requires_grad_()


def coins(*shape):
    return torch.rand(shape) < 0.5


def assert_same_gradients(got, inputs, want, wide, scale=None):
    grad = torch.randn_like(got)
    pairs = torch.autograd.grad(got, inputs, grad), torch.autograd.grad(want, wide, exact(grad))
    for ours, theirs in zip(*pairs, strict=True):
        assert_rounded(ours, theirs, scale)


@given(shapes, dtypes, dtypes, layouts, seeds, st.sampled_from([None, 0.25, -1.0]))
def test_supermask_keeps_scores_not_below_the_threshold(
    device, shape, dtype, score_dtype, layout, seed, threshold
):
    torch.manual_seed(seed)
    weight = drawn(shape, dtype, layout, device)
    scores = relaid((torch.randn(shape) * 4).round().div(4).to(device, score_dtype), layout).requires_grad_()
    grad = torch.randn_like(weight)
    kept = scores >= (threshold or 0)
    out = supermask(weight, scores, threshold=threshold)
    out.backward(grad)
    assert torch.equal(out, weight * kept)
    assert torch.equal(weight.grad, grad * kept)
    assert torch.equal(scores.grad, (grad * weight).to(score_dtype))


@given(shapes, dtypes, seeds, st.sampled_from([0, 0.1, 0.5, 1]))
def test_supermask_keeps_a_density_with_ties_to_the_lowest_index(device, shape, dtype, seed, density):
    torch.manual_seed(seed)
    weight, scores = drawn(shape, dtype, "contiguous", device), torch.randn(shape).round().to(device, dtype)
    kept = torch.zeros(scores.numel(), dtype=torch.bool, device=device)
    kept[scores.flatten().argsort(descending=True, stable=True)[: round(density * len(kept))]] = True
    out = supermask(weight, scores.requires_grad_(), density=density)
    out.sum().backward()
    assert torch.equal(out, weight * kept.view(shape))
    assert torch.equal(weight.grad, kept.view(shape).to(dtype))
    assert torch.equal(scores.grad, weight)


def test_a_nan_score_keeps_and_a_dropped_nan_weight_vanishes(device):
    weight = torch.tensor([1, math.nan, 3, 4], device=device)
    scores = torch.tensor([math.nan, -1, -0.0, -1e-30], device=device)
    assert supermask(weight, scores).tolist() == [1, 0, 3, 0]


def test_the_threshold_is_rounded_as_the_scores_were(device):
    scores = torch.full((3,), 0.7, dtype=torch.bfloat16, device=device)
    assert scores[0].item() < 0.7
    assert supermask(torch.ones_like(scores), scores, threshold=0.7).all()


def check_superposition(shape, tasks, dtype, layout, device):
    masks = coins(tasks, *shape)
    inputs = drawn(shape, dtype, layout, device), drawn(tasks, torch.float32, layout, device)
    weight, alpha = wide = [exact(each) for each in inputs]
    got = superpose(inputs[0], MaskStack.from_bool(masks).to(device), inputs[1])
    want = weight * (masks.movedim(0, -1) * alpha).sum(-1)
    assert got.dtype == dtype
    assert_rounded(got, want, scale=8)
    assert_same_gradients(got, inputs, want, wide, scale=8 + math.sqrt(weight.numel()))


@given(shapes, task_counts, dtypes, layouts, seeds)
def test_superposition_and_its_gradients_follow_the_formula(device, shape, tasks, dtype, layout, seed):
    torch.manual_seed(seed)
    check_superposition(shape, tasks, dtype, layout, device)


def check_signed(leading, inputs, outputs, dtype, layout, device):
    mask, negative = coins(outputs, inputs), coins(outputs, inputs)
    x = drawn((*leading, inputs), dtype, layout, device)
    wide = exact(x)
    got = supermask_linear(x, *(BitMask.from_bool(each).to(device) for each in (mask, negative)), 0.3)
    want = wide @ (mask * (1 - 2 * negative) * torch.tensor(0.3, dtype=dtype).double()).t()
    assert got.dtype == dtype
    assert_rounded(got, want, scale=4)
    assert_same_gradients(got, [x], want, [wide], scale=4)


@given(st.sampled_from([(), (0,), (1,), (2,), (3,), (2, 3), (70,)]), widths, widths, dtypes, layouts, seeds)
def test_the_two_bit_product_equals_the_dense_one(device, leading, inputs, outputs, dtype, layout, seed):
    torch.manual_seed(seed)
    check_signed(leading, inputs, min(outputs, 100), dtype, layout, device)


@pytest.mark.parametrize("kernel", list(Kernel))
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_two_bit_kernel_at_the_edges_of_its_tiles(threaded, monkeypatch, kernel, dtype):
    monkeypatch.setattr(costs.signed_linear, "choose", lambda *_: kernel)
    monkeypatch.setattr(cpu, "_REBUILT_AT_ONCE", 1 << 14)
    for leading, inputs, outputs in [
        ((0,), 5, 3),
        ((), 1, 1),
        ((3,), 0, 7),
        ((2,), 7, 0),
        ((5, 7), 33, 17),
        ((16,), 64, 1100),
        ((49,), 1061, 65),
        ((130,), 127, 301),
    ]:
        check_signed(leading, inputs, outputs, dtype, "contiguous", "cpu")


@pytest.mark.parametrize("kernel", [Kernel.FEW_SAMPLES, Kernel.MANY_SAMPLES])
def test_a_nan_input_reaches_only_its_own_sample_and_kept_weights(threaded, monkeypatch, kernel):
    monkeypatch.setattr(costs.signed_linear, "choose", lambda *_: kernel)
    mask, x = coins(40, 37), torch.randn(19, 37, requires_grad=True)
    x.data[18, 0] = math.nan
    out = supermask_linear(x, BitMask.from_bool(mask), BitMask.from_bool(coins(40, 37)), 1.0)
    out.backward(torch.ones_like(out).index_put_((torch.tensor(3), torch.tensor(39)), x.data[18, 0]))
    assert out.isnan().equal((torch.arange(19) == 18)[:, None] & mask[:, 0])
    assert x.grad.isnan().equal((torch.arange(19) == 3)[:, None] & mask[39])


def check_scored(leading, inputs, outputs, density, odd_one, dtype, layout, device):
    """`odd_one` is a weight whose magnitude differs from the others'."""
    weight = (coins(outputs, inputs).float() - 0.5).to(device, dtype)
    if odd_one is not None and weight.numel():
        weight.view(-1)[odd_one] = 3
    tensors = [drawn(shape, dtype, layout, device) for shape in ((*leading, inputs), weight.shape)]
    x, scores = wide = [exact(each) for each in tensors]
    rule = density, 0.25 if density is None else None
    got = scored_linear(tensors[0], relaid(weight, layout), tensors[1], *rule)
    want = x @ supermask(exact(weight), scores, density=rule[0], threshold=rule[1]).T
    assert_rounded(got, want, scale=4)
    assert_same_gradients(got.mul_(1), tensors, want, wide, scale=8)


@given(
    st.sampled_from([(), (0,), (2, 3), (40,)]),
    widths,
    st.sampled_from([0, 1, 33]),
    st.sampled_from([None, 0.3]),
    st.sampled_from([None, None, 0, -1]),
    dtypes,
    layouts,
    seeds,
)
def test_the_scored_product_equals_the_dense_one(
    device, leading, inputs, outputs, density, odd_one, dtype, layout, seed
):
    torch.manual_seed(seed)
    check_scored(leading, inputs, outputs, density, odd_one, dtype, layout, device)


def test_the_scored_product_has_the_second_derivatives_of_its_parts():
    weight = coins(3, 5).double() - 0.5
    inputs = [drawn(shape, torch.float64, "", "cpu") for shape in ((4, 5), (3, 5))]

    def second(out):
        first = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), inputs)

    x, scores = inputs
    torch.testing.assert_close(
        second(scored_linear(x, weight, scores, None, None)), second(x @ supermask(weight, scores).T)
    )


def check_stacked(batch, inputs, outputs, tasks, shared, dtype, layout, device):
    masks = coins(tasks, outputs, inputs)
    weight = drawn((outputs, inputs), dtype, layout, device)
    x = drawn((batch, inputs) if shared else (batch, inputs, tasks), dtype, layout, device)
    got = stacked_linear(x, weight, MaskStack.from_bool(masks).to(device))
    assert got.dtype == dtype
    assert_rounded(got, torch.einsum(f"bi{'' if shared else 't'},toi->bot", exact(x), masks * exact(weight)))


@given(st.integers(0, 3), widths, st.integers(0, 9), task_counts, st.booleans(), dtypes, layouts, seeds)
def test_every_mask_runs_at_once(device, batch, inputs, outputs, tasks, shared, dtype, layout, seed):
    torch.manual_seed(seed)
    check_stacked(batch, inputs, outputs, tasks, shared, dtype, layout, device)


def test_threads_share_the_work(threaded):
    plain = torch.float32, "contiguous", "cpu"
    weight, scores = torch.randn(2, 301, 333)
    assert torch.equal(supermask(weight, scores), weight * (scores >= 0))
    for tasks in 5, 70:
        check_superposition((251, 301), tasks, *plain)
    for batch in 1, 2, 7, 65:
        check_signed((batch,), 4501, 470, *plain)
    for odd_one in None, 200_000:
        check_scored((70,), 801, 303, None, odd_one, *plain)
    for shared in True, False:
        check_stacked(2, 785, 41, 37, shared, *plain)


@pytest.mark.parametrize("tasks", [2, 40])
def test_a_nan_weight_reaches_only_the_masks_that_keep_it(device, tasks):
    weight, x = torch.randn(3, 50, device=device), torch.randn(1, 50, device=device)
    masks = coins(tasks, 3, 50)
    weight[1, 7], masks[:, 1, 7] = math.nan, False
    stack = MaskStack.from_bool(masks).to(device)
    assert superpose(weight, stack, torch.ones(tasks, device=device))[1, 7] == 0

    masks[1, 1, 7] = True
    stack = MaskStack.from_bool(masks).to(device)
    assert masked_sums(weight, torch.ones_like(weight), stack).isnan().nonzero().tolist() == [[1]]
    for each in x, x[..., None].expand(1, 50, tasks):
        assert stacked_linear(each, weight, stack).isnan().nonzero().tolist() == [[0, 1, 1]]


def test_first_and_second_derivatives():
    stack = MaskStack.from_bool(coins(3, 2, 5))
    weight, grad, alpha, x = (drawn(shape, torch.float64, "", "cpu") for shape in [(2, 5), (2, 5), 3, 5])
    for check in gradcheck, gradgradcheck:
        assert check(lambda w, a: superpose(w, stack, a), (weight, alpha))
        assert check(lambda w, g: masked_sums(w, g, stack), (weight, grad))
        assert check(lambda x: supermask_linear(x, stack[0], stack[1], 0.3), x)
        assert check(lambda w: supermask(w, grad.detach()), weight)


def test_backward_keeps_no_float_mask():
    stack = MaskStack.from_bool(coins(40, 8, 64))
    weight, alpha = torch.randn(8, 64), torch.rand(40, requires_grad=True)
    assert saved_bytes(lambda: superpose(weight, stack, alpha)) == weight.nbytes + stack.nbytes + alpha.nbytes
    x, bits = torch.randn(9, 64, requires_grad=True), [BitMask.from_bool(coins(8, 64)) for _ in range(2)]
    assert saved_bytes(lambda: supermask_linear(x, *bits, 1.0)) == 2 * bits[0].nbytes


def test_ops_are_well_declared(device):
    ops = torch.ops.sparsecl
    weight, other = (drawn((3, 5), torch.float32, "transposed", device) for _ in range(2))
    stack = MaskStack.from_bool(coins(2, 3, 5)).to(device).words
    for op, arguments in [
        (ops.supermask, (weight, other, None, 0.1)),
        (ops.superpose, (weight, stack, drawn(2, torch.float32, "", device))),
        (ops.masked_sums, (weight, other, stack)),
        (ops.signed_linear, (other, stack[0], stack[1], 3, 0.5)),
        (ops.signed_transposed, (other, stack[0], stack[1], 3, 0.5)),
        (ops.scored_product, (other, weight.detach(), other, None, 0.1, False)),
        (ops.score_gradient, (other.detach().T, other.detach().T, weight.detach()[:, :3])),
        (ops.signed_weight, (other.detach(), stack[0], stack[1], 15, 0.5)),
        (ops.stacked_linear, (other.detach(), weight.detach(), stack)),
    ]:
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))


def test_compile_and_func_grad_agree_with_eager():
    stack = MaskStack.from_bool(coins(3, 4, 4))
    mask, negative, weight = stack[0], stack[1], torch.randn(4, 4)

    def loss(scores, alpha):
        mixed = superpose(supermask(weight, scores) + supermask(weight, scores, density=0.5), stack, alpha)
        return supermask_linear(mixed, mask, negative, 0.5).square().sum()

    inputs = torch.randn(4, 4, requires_grad=True), torch.randn(3, requires_grad=True)
    want = torch.autograd.grad(loss(*inputs), inputs)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(*inputs), inputs), want)
    torch.testing.assert_close(torch.func.grad(loss, (0, 1))(*inputs), want)


W, STACK = torch.zeros(2, 3), MaskStack.from_bool(torch.ones(4, 2, 3, dtype=torch.bool))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: supermask(W, W.t()), ValueError, r"scores must have weight's shape \(2, 3\); got \(3, 2\)"),
        (lambda: supermask(W, W.long()), TypeError, "scores must be float32"),
        (lambda: supermask(W, W, density=0.5, threshold=0), ValueError, "not both"),
        (lambda: supermask(W, W, density=1.5), ValueError, "density must be between 0 and 1"),
        (lambda: supermask(W, W, threshold=math.nan), ValueError, "threshold must be a number"),
        (lambda: superpose(W, STACK.to_bool(), W), TypeError, "masks must be a MaskStack"),
        (lambda: superpose(W.t(), STACK, W), ValueError, "masks must have weight's shape"),
        (lambda: superpose(W, STACK, torch.ones(3)), ValueError, r"alpha must have shape \(4,\)"),
        (lambda: superpose(W, STACK.to("meta"), W), ValueError, "masks must be on cpu"),
        (lambda: masked_sums(W, W.half(), STACK), TypeError, "grad must be torch.float32"),
        (lambda: supermask_linear(W.t(), STACK[0], STACK[1], 1), ValueError, r"x must have shape \(..., 3\)"),
        (lambda: supermask_linear(W, STACK[0], W, 1), TypeError, "negative must be a BitMask"),
        (lambda: stacked_linear(torch.zeros(1, 3, 5), W, STACK), ValueError, r"or \(batch, 3, 4\)"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
