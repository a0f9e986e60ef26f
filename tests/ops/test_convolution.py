import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.functional import conv2d

from sparsecl_kernels import BitMask, Pattern
from sparsecl_kernels.functional import masked_conv2d, sparse_conv2d
from sparsecl_kernels.ops.convolution import costs
from sparsecl_kernels.ops.convolution.layout import Layout
from sparsecl_kernels.ops.routing import forcing
from sparsecl_kernels.ops.sparse.costs import BLOCKED, INDEXED, TILED
from sparsecl_kernels.runtime.extension import kernels

from ..support import assert_rounded, dtypes, exact, relaid, seeds

formats = st.sampled_from(["contiguous", "channels_last", "stepped", "offset"])
kinds = st.sampled_from(["sparse", "masked", "straight_through"])


@pytest.fixture
def never_dense():
    with forcing(costs.DEPTHWISE, costs.PANELS):
        yield


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def formatted(x, layout):
    return x.contiguous(memory_format=torch.channels_last) if layout == "channels_last" else relaid(x, layout)


def convolve(kind, x, weight, mask, bias, *sizes):
    if kind == "sparse":
        pattern = Pattern.from_mask(mask.flatten(1))
        return sparse_conv2d(x, weight[mask], pattern, weight.shape[2:], bias, *sizes)
    return masked_conv2d(x, weight, BitMask.from_bool(mask), bias, *sizes, straight_through=kind != "masked")


def check(kind, x_shape, weight_shape, sizes, density=0.2, dtype=torch.float32, layouts=("contiguous",) * 2,
          device="cpu", wanted=(True, True, True)):  # fmt: skip
    mask = (torch.rand(weight_shape) < density * 2 * torch.rand(weight_shape[0], 1, 1, 1)).to(device)
    x = formatted(torch.randn(x_shape).to(device, dtype), layouts[0])
    weight = torch.randn(weight_shape).to(device, dtype).masked_fill(~mask, torch.nan)
    inputs = [x, weight, torch.randn(weight_shape[0]).to(device, dtype)]
    wide = [exact(each.requires_grad_(flag)) for each, flag in zip(inputs, wanted, strict=True)]
    kept = wide[1].where(mask.cpu(), 0)
    if kind == "straight_through":
        kept = wide[1] = exact(kept)
    want = conv2d(wide[0], kept, wide[2], *sizes)
    out = convolve(kind, x, weight, mask, inputs[2], *sizes)
    assert out.dtype == dtype
    if layouts[0] == "channels_last" and not x.is_contiguous():
        assert out.is_contiguous(memory_format=torch.channels_last)
    else:
        assert out.is_contiguous()
    # torch's own half-precision convolutions round more than once.
    slack = 1 if dtype is torch.float32 else torch.finfo(dtype).eps / 1e-5
    assert_rounded(out, want, slack * (1 + want.abs().max().item()) if want.numel() else 0)

    grad = formatted(torch.randn_like(out), layouts[1])
    out.backward(grad)
    want.backward(exact(grad))
    for got, expected in zip(inputs, wide, strict=True):
        if got.requires_grad:
            assert_rounded(
                got.grad,
                expected.grad,
                slack * (1 + expected.grad.norm(torch.inf).item()) if got.numel() else 0,
            )


def check_drawn(kind, batch, channels, extra, kernel, stride, padding, dilation, groups, **options):
    image = [
        max(1, d * (k - 1) + 1 - 2 * p) + e
        for d, k, p, e in zip(dilation, kernel, padding, extra, strict=True)
    ]
    shapes = (batch, channels[0] * groups, *image), (channels[1] * groups, channels[0], *kernel)
    check(kind, *shapes, (stride, padding, dilation, groups), **options)


geometries = st.tuples(pairs(1, 4), pairs(1, 3), pairs(0, 3), pairs(1, 3), st.integers(1, 3))
wants = st.sampled_from(
    [(True, True, True), (True, False, False), (False, True, False), (False, False, True)]
)


@given(kinds, st.integers(0, 3), pairs(1, 9), pairs(0, 9), geometries, dtypes, formats, formats, wants, seeds)
def test_outputs_and_gradients_equal_dense(
    device, kind, batch, channels, extra, geometry, dtype, first, second, wanted, seed
):
    torch.manual_seed(seed)
    check_drawn(
        kind,
        batch,
        channels,
        extra,
        *geometry,
        dtype=dtype,
        layouts=(first, second),
        device=device,
        wanted=wanted,
    )


@settings(max_examples=40)
@given(st.integers(1, 4), pairs(5, 40), pairs(0, 24), geometries, dtypes, formats, formats, seeds)
def test_larger_geometries(
    threaded, never_dense, batch, channels, extra, geometry, dtype, first, second, seed
):
    torch.manual_seed(seed)
    check_drawn(
        "sparse", batch, channels, extra, *geometry, density=0.05, dtype=dtype, layouts=(first, second)
    )


@settings(max_examples=60)
@given(st.integers(0, 3), st.integers(2, 50), pairs(0, 40), geometries, dtypes, formats, seeds)
def test_depthwise_geometries(threaded, never_dense, batch, channels, extra, geometry, dtype, layout, seed):
    torch.manual_seed(seed)
    options = {"dtype": dtype, "layouts": (layout, layout), "wanted": (False, False, True)}
    check_drawn("sparse", batch, (1, 1), extra, *geometry[:-1], channels, **options)


@given(st.integers(1, 3), st.integers(2, 40), pairs(1, 14), geometries, dtypes, formats, wants, seeds)
def test_depthwise_gradients_channels_last(
    threaded, never_dense, batch, channels, extra, geometry, dtype, layout, wanted, seed
):
    torch.manual_seed(seed)
    options = {"dtype": dtype, "layouts": ("channels_last", layout), "wanted": wanted}
    check_drawn("sparse", batch, (1, 1), extra, *geometry[:-1], channels, **options)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "sizes", "density"),
    [
        ((1, 3, 45, 50), (20, 3, 7, 7), (2, 3), 0.1),
        ((1, 300, 7, 7), (530, 300, 1, 1), (1, 0), 0.1),
        ((7, 70, 7, 7), (140, 70, 3, 3), (1, 1), 0.1),
        ((2, 150, 14, 14), (33, 150, 1, 1), (2, 0), 0.1),
        ((40, 600, 1, 1), (50, 600, 1, 1), (1, 0), 0.004),
        ((2, 8, 3, 300), (8, 8, 1, 3), ((1, 20), 0), 0.2),
        ((2, 20, 9, 9), (20, 20, 3, 3), (1, 1), 0),
        ((2, 20, 9, 9), (20, 20, 3, 3), (1, 1), 9),
        ((2, 20, 9, 9), (20, 1, 3, 3), (1, 1, 1, 20), 0.3),
        ((5, 50, 19, 17), (50, 1, 3, 3), (1, 1, 1, 50), 0.3),
        ((3, 8, 30, 30), (40, 8, 3, 3), (1, 1), 0.3),
        ((2, 20, 1, 1), (20, 1, 3, 3), (1, 2, 1, 20), 0.3),
        ((2, 20, 3, 3), (20, 1, 3, 3), (1, 0, 1, 20), 0.3),
    ],
)
def test_layers_of_real_models(threaded, never_dense, layout, x_shape, weight_shape, sizes, density):
    check("sparse", x_shape, weight_shape, sizes, density, layouts=(layout, layout))


@pytest.mark.parametrize("route", [costs.DENSE, costs.PANELS])
@given(kinds, pairs(1, 40), geometries, st.sampled_from([0.03, 0.5]), dtypes, formats, formats, wants, seeds)
def test_each_cpu_route(
    threaded, route, kind, channels, geometry, density, dtype, first, second, wanted, seed
):
    torch.manual_seed(seed)
    options = {"density": density, "dtype": dtype, "layouts": (first, second), "wanted": wanted}
    with forcing(route):
        check_drawn(kind, 2, channels, (2, 3), *geometry, **options)


@pytest.mark.parametrize(
    ("route", "shapes"),
    [(TILED, [(5, 7, 9), (70, 1, 1)]), (INDEXED, [(1, 2, 2), (3, 1, 1)]), (BLOCKED, [(5, 7, 9), (1, 1, 1)])],
)
@settings(max_examples=12)
@given(st.sampled_from(["sparse", "masked"]), pairs(9, 150), st.integers(0, 1), dtypes, formats, wants, seeds)
def test_pointwise_layers_on_the_linear_kernels(
    threaded, route, shapes, kind, channels, which, dtype, layout, wanted, seed
):
    torch.manual_seed(seed)
    (batch, *image), options = (
        shapes[which],
        {"dtype": dtype, "layouts": ("channels_last", layout), "wanted": wanted},
    )
    with forcing(route):
        check(kind, (batch, channels[0], *image), (channels[1], channels[0], 1, 1), (1, 0), **options)


@pytest.mark.parametrize("route", [costs.DENSE, costs.PANELS])
def test_a_channels_last_weight(threaded, route):
    x, weight = (formatted(torch.randn(shape), "channels_last") for shape in ((2, 37, 6, 6), (200, 37, 5, 4)))
    mask = torch.rand(weight.shape) < 0.3
    with forcing(route):
        assert_rounded(convolve("masked", x, weight, mask, None), conv2d(exact(x), exact(weight) * mask))


@pytest.mark.parametrize("kind", ["sparse", "straight_through"])
def test_a_strided_pointwise_layer_with_few_channels(kind):
    """torch's own weight gradient corrupts the heap here."""
    with forcing(costs.DENSE):
        for _ in range(5):
            check(kind, (2, 7, 64, 64), (11, 7, 1, 1), (2, 0), 9, layouts=("channels_last",) * 2)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("rows", [9, 70])
def test_the_bias_gradient_of_large_images(threaded, never_dense, layout, rows):
    bias, pattern = (
        torch.zeros(rows, requires_grad=True),
        Pattern.from_mask(torch.ones(rows, 1, dtype=torch.bool)),
    )
    out = sparse_conv2d(torch.ones(2, 1, 150, 131), torch.ones(rows), pattern, 1, bias)
    out.backward(grad := formatted(torch.rand_like(out), layout))
    assert_rounded(bias.grad, exact(grad).sum((0, 2, 3)))


@pytest.mark.parametrize(
    ("channels", "groups", "density", "expected"),
    [(256, 1, 0.1, False), (256, 1, 0.9, True), (128, 32, 0.1, False), (256, 256, 0.3, False)],
)
def test_the_dense_convolution_takes_over_where_it_is_faster(channels, groups, density, expected):
    layout = Layout((8, channels, 28, 28), False, channels, (3, 3), (1, 1), (1, 1), (1, 1), groups)
    entries = round(density * channels * layout.columns)
    route = costs.convolution.choose(kernels(), 2, torch.float32, layout, entries, False, False)
    assert (route is costs.DENSE) == expected


@pytest.mark.parametrize("kind", ["sparse", "masked", "straight_through"])
def test_a_kernel_too_large_for_a_plan(kind):
    check(kind, (2, 2, 40, 35), (3, 2, 33, 33), (1, 0), density=0.01)


@pytest.mark.parametrize(
    ("crow", "col"), [([0, 1, 2], [0, 4]), ([0, 1, 2], [-1, 0]), ([0, 2, 2], [1, 1]), ([0, 3, 2], [0, 1])]
)
@pytest.mark.parametrize(("channels", "kernel", "groups"), [(4, 1, 1), (2, 2, 2)])
def test_the_kernels_bound_the_indices_they_are_given(crow, col, channels, kernel, groups):
    pattern = Pattern(torch.tensor(crow, dtype=torch.int32), torch.tensor(col, dtype=torch.int16), (2, 4))
    with pytest.raises(IndexError, match="col"):
        sparse_conv2d(torch.ones(1, channels, 3, 3), torch.ones(2), pattern, kernel, groups=groups)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("kind", ["sparse", "masked"])
def test_named_padding_and_one_image(device, kind, padding):
    check(kind, (4, 9, 8), (6, 4, 2, 3), (1, padding, (3, 2)), device=device)


def test_values_are_read_in_place_and_calls_repeat(threaded):
    x, pattern = torch.randn(3, 32, 12, 12, requires_grad=True), Pattern.from_mask(torch.rand(40, 288) < 0.1)
    values = torch.randn(pattern.nnz, requires_grad=True)

    def step():
        out = sparse_conv2d(x, values, pattern, 3)
        return out, *torch.autograd.grad(out, (x, values), out)

    first = step()
    torch.testing.assert_close(step(), first, rtol=0, atol=0)
    values.data.mul_(2)
    assert torch.equal(step()[0], 2 * first[0])


@pytest.mark.parametrize("kind", ["sparse", "masked"])
def test_first_and_second_derivatives(kind):
    mask = torch.rand(4, 2, 2, 3) < 0.5
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((2, 4, 4, 3), mask.shape, (4,))
    ]

    def function(x, weight, bias):
        return convolve(kind, x, weight, mask, bias, (2, 1), 1, 1, 2)

    assert gradcheck(function, inputs, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_opcheck(layout):
    x, weight = formatted(torch.randn(2, 8, 5, 5), layout), torch.randn(6, 8, 3, 3)
    mask, grad = torch.rand(weight.shape) < 0.1, torch.randn(2, 6, 5, 5)
    pattern, words = Pattern.from_mask(mask.flatten(1)), BitMask.from_bool(mask).words
    ops, sizes, values = torch.ops.sparsecl, ((3, 3), (1, 1), (1, 1), (1, 1), 1), weight[mask]
    indices = pattern.crow, pattern.col
    torch.library.opcheck(ops.sparse_convolution_backward, (grad, x, values, *indices, [True] * 3, *sizes))
    torch.library.opcheck(ops.masked_convolution_backward, (grad, x, weight, words, True, [True] * 3, *sizes))
    torch.library.opcheck(
        ops.sparse_convolution, (x.requires_grad_(), values.requires_grad_(), None, *indices, *sizes)
    )
    torch.library.opcheck(ops.masked_convolution, (x, weight.requires_grad_(), None, words, False, *sizes))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(1, 3, 5, 5)}, ValueError, r"x must have shape \(\[batch,\] 2, height, width\)"),
        ({"x": torch.ones(1, 2, 2, 5)}, ValueError, "must hold a kernel"),
        ({"x": torch.ones(1, 2, 5, 5).half()}, TypeError, "values must have x's dtype"),
        ({"values": torch.ones(3)}, ValueError, r"values must have shape \(72,\)"),
        ({"pattern": None}, TypeError, "pattern must be a Pattern"),
        ({"kernel_size": 2}, ValueError, "whole kernels"),
        ({"bias": torch.ones(3)}, ValueError, r"bias must have shape \(4,\)"),
        ({"stride": 0}, ValueError, "stride must be at least 1"),
        ({"stride": 2, "padding": "same"}, ValueError, "needs a stride of 1"),
        ({"padding": (1, 1, 1)}, ValueError, "padding must be an integer or"),
        ({"padding": "full"}, ValueError, "padding must be"),
        ({"dilation": 1.5}, TypeError, "dilation must be an integer"),
        ({"groups": 3}, ValueError, "groups must divide"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    pattern = Pattern.from_mask(torch.ones(4, 18, dtype=torch.bool))
    arguments = {"x": torch.ones(1, 2, 5, 5), "values": torch.ones(72), "pattern": pattern, "kernel_size": 3}
    with pytest.raises(error, match=message):
        sparse_conv2d(**arguments | change)
