import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from sparsecl_kernels import use_backend
from sparsecl_kernels.formats import Int8Weight, Pattern
from sparsecl_kernels.nn.quantized import QuantizedLinear
from sparsecl_kernels.ops.epilogue import ACTIVATIONS
from sparsecl_kernels.ops.int8 import Norm, cpu, gpu, int8_conv2d, int8_feed_forward, int8_linear, prepared
from sparsecl_kernels.runtime import buffers, op
from sparsecl_kernels.runtime.backend import chosen_backend
from sparsecl_kernels.runtime.extension import available_int8_instruction_sets, cap_instruction_set
from sparsecl_kernels.runtime.torch_compat import int8_matmul


@pytest.fixture(params=["reference", *available_int8_instruction_sets()])
def build(request):
    """Runs the test on the reference and on each build of the int8 kernels."""
    with use_backend("reference") if request.param == "reference" else cap_instruction_set(request.param):
        yield


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def random_mask(rows, columns, density, block=(1, 1)):
    kept = torch.rand(-(-rows // block[0]), -(-columns // block[1])) < density
    return kept.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns]


def as_weight(integers, mask=None):
    scales = torch.ones(len(integers))
    if mask is None:
        return Int8Weight(integers.to(torch.int8), scales)
    return Int8Weight(integers[mask].to(torch.int8), scales, Pattern.from_mask(mask))


def integer_weight(rows, columns, density, block=(1, 1)):
    """With every int8 value, so that many pairs of products would saturate in 16 bits."""
    mask = random_mask(rows, columns, density, block)
    integers = torch.randint(-128, 128, (rows, columns)) * mask
    return as_weight(integers, mask if density < 1 else None), integers


def integer_samples(count, width):
    """Each spans 255 and holds zero within that, so its step is 1 and quantising loses nothing."""
    levels = torch.randint(0, 256, (count, width))
    levels[:, 0], levels[:, -1] = 0, 255
    return levels - torch.randint(0, 256, (count, 1))


def float_weight(rows, columns, density, smoothed=False):
    mask, dense = random_mask(rows, columns, density), torch.randn(rows, columns) / (density * columns) ** 0.5
    input_scales = torch.rand(columns) + 0.5 if smoothed else None
    if density == 1:
        return Int8Weight.from_float(dense, None, input_scales)
    return Int8Weight.from_float(dense[mask], Pattern.from_mask(mask), input_scales)


def relative_error(got, expected):
    return float((got - expected).norm() / expected.norm())


@settings(max_examples=20)
@given(
    st.sampled_from([1, 2, 7, 15, 31, 64, 100, 150, 275]),
    st.sampled_from([1, 17, 130, 300]),
    st.sampled_from([2, 63, 130, 1700]),
    st.sampled_from([0, 0.02, 0.1, 0.3, 0.7, 1]),
    st.sampled_from([(1, 1), (1, 4), (4, 1), (16, 16)]),
)
def test_sums_are_exact(build, samples, rows, columns, density, block):
    weight, integers = integer_weight(rows, columns, density, block)
    x = integer_samples(samples, columns)
    assert int8_linear(x.float(), weight).equal((x @ integers.T).float())


@pytest.mark.parametrize(("density", "block"), [(0.1, (1, 1)), (0.1, (1, 4)), (1, (1, 1))])
@pytest.mark.parametrize("extreme", [-128, 127])
def test_the_largest_products_do_not_saturate(build, density, block, extreme):
    mask = random_mask(64, 512, density, block)
    x = torch.full((67, 512), 255)
    got = int8_linear(x.float(), as_weight(mask * extreme, mask))
    assert got.equal((x @ (mask * extreme).T).float())


@pytest.mark.parametrize("samples", [9, 100, 410])
def test_threads_change_nothing(build, samples, three_threads):
    up, down = float_weight(400, 200, 0.1), float_weight(200, 400, 0.1)
    x = torch.randn(samples, 200)
    options = {"activation": "gelu", "residual": x, "norm_after": Norm()}
    shared = int8_linear(x, up), int8_feed_forward(x, up, None, down, None, **options)
    torch.set_num_threads(1)
    assert shared[0].equal(int8_linear(x, up))
    assert shared[1].equal(int8_feed_forward(x, up, None, down, None, **options))


@pytest.mark.parametrize("density", [0.1, 1])
def test_a_product_is_near_the_float_one_and_rounds_as_the_reference_does(build, density):
    weight, bias, x = float_weight(70, 333, density, True), torch.randn(70), torch.randn(3, 23, 333)
    got = int8_linear(x, weight, bias)
    assert relative_error(got, functional.linear(x, weight.to_dense(), bias)) < 0.01
    with use_backend("reference"):
        torch.testing.assert_close(got, int8_linear(x, weight, bias))


def test_input_scales_save_the_small_channels_from_an_outlier(build):
    x, dense, scales = torch.randn(20, 256), torch.randn(32, 256), torch.ones(256)
    x[:, 7] *= 100
    dense[:, 7] /= 100
    scales[7] = 0.01
    plain, smoothed = (int8_linear(x, Int8Weight.from_float(dense, None, each)) for each in (None, scales))
    assert relative_error(smoothed, x @ dense.T) < 0.015 < 0.05 < relative_error(plain, x @ dense.T)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_epilogue_adds_then_activates(build, activation):
    weight, bias, x = float_weight(37, 90, 0.1), torch.randn(37), torch.randn(67, 90)
    residual = torch.randn(67, 37) * 10.0 ** torch.randint(-2, 3, (67, 1))
    got = int8_linear(x, weight, bias, activation=activation, residual=residual)
    expected = ACTIVATIONS[activation]((int8_linear(x, weight, bias) + residual).double())
    torch.testing.assert_close(got, expected.float(), atol=2e-6, rtol=2e-6)


@pytest.mark.parametrize("centered", [True, False])
def test_norms_on_both_sides(build, centered):
    weight, x = float_weight(150, 75, 0.2, True), torch.randn(21, 75) + 3
    before, after = (
        Norm(torch.randn(75), None, 0.1, centered),
        Norm(torch.randn(150), torch.randn(150), 0.2, centered),
    )

    def normalized(x, norm):
        plain = (functional.layer_norm if centered else functional.rms_norm)(
            x, x.shape[-1:], norm.weight, eps=norm.eps
        )
        return plain if norm.bias is None else plain + norm.bias

    plain = int8_linear(normalized(x, before), weight)
    assert relative_error(int8_linear(x, weight, norm_before=before), plain) < 1e-3
    torch.testing.assert_close(
        int8_linear(x, weight, norm_after=after), normalized(int8_linear(x, weight), after)
    )


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("samples", "density"), [(3, 0.1), (125, 0.1), (70, 1)])
def test_a_feed_forward_is_its_two_products(build, gated, samples, density):
    up, down = float_weight(450 * (1 + gated), 210, density, True), float_weight(210, 450, density, True)
    biases, x = (torch.randn(up.shape[0]), torch.randn(210)), torch.randn(samples, 210)
    norms = {"norm_before": Norm(centered=False), "norm_after": Norm(torch.randn(210))}
    got = int8_feed_forward(
        x, up, biases[0], down, biases[1], activation="silu", gated=gated, residual=x, **norms
    )
    hidden = int8_linear(x, up, biases[0], norm_before=norms["norm_before"])
    hidden = functional.silu(hidden[:, :450]) * (hidden[:, 450:] if gated else 1)
    expected = int8_linear(hidden, down, biases[1], residual=x, norm_after=norms["norm_after"])
    assert relative_error(got, expected) < 3e-4  # a few hidden values may round to the next level


def test_a_feed_forward_in_blocks_is_its_two_products(build):
    (up, _), (down, _) = integer_weight(446, 200, 0.1, (1, 4)), integer_weight(200, 446, 0.1, (1, 4))
    x = integer_samples(64, 200).float()
    got = int8_feed_forward(x, up, None, down, None, activation="relu")
    assert got.equal(int8_linear(int8_linear(x, up, activation="relu"), down))


@settings(max_examples=20)
@given(
    st.sampled_from([(1, 1), (3, 3), (2, 5)]),
    st.sampled_from([1, 2, (1, 3)]),
    st.sampled_from([0, 1, (2, 0)]),
    st.sampled_from([1, 2]),
    st.sampled_from([(3, 20, 1), (70, 140, 1), (24, 36, 4), (10, 10, 10)]),
    st.sampled_from([0.1, 1]),
    st.booleans(),
)
def test_convolutions_are_exact(build, kernel, stride, padding, dilation, widths, density, channels_last):
    channels, rows, groups = widths
    weight, integers = integer_weight(rows, channels // groups * kernel[0] * kernel[1], density)
    x = torch.randint(0, 256, (2, channels, 9, 11))
    x[:, 0], x[:, 1] = 0, 255
    x = (x - torch.tensor([0, 77]).view(2, 1, 1, 1)).float()
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    sizes = stride, padding, dilation, groups
    expected = functional.conv2d(x.double(), integers.double().view(rows, -1, *kernel), None, *sizes)
    got = int8_conv2d(x, weight, kernel, None, *sizes)
    assert got.equal(expected.float())
    assert got.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("kernel", [1, 3, 4])
def test_a_convolution_with_its_epilogue(build, kernel, three_threads):
    weight, bias = float_weight(40, 48 * kernel**2, 0.2), torch.randn(40)
    x, residual = (
        torch.randn(3, 48, 13, 13) * torch.tensor([1, 9, 0.1]).view(3, 1, 1, 1),
        torch.randn(3, 40, 13, 13),
    )
    got = int8_conv2d(x, weight, kernel, bias, padding="same", activation="relu", residual=residual)
    with use_backend("reference"):
        plain = int8_conv2d(x, weight, kernel, bias, padding="same")
    torch.testing.assert_close(got, (plain + residual).relu())
    overwriting = prepared(
        int8_conv2d, weight, kernel, bias, padding="same", activation="relu", in_place=True
    )
    assert overwriting(x, residual.contiguous(memory_format=torch.channels_last)).equal(got)
    assert int8_conv2d(
        x[1], weight, kernel, bias, padding="same", activation="relu", residual=residual[1]
    ).allclose(got[1], atol=1e-5)


@pytest.mark.parametrize("special", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_sample_that_is_not_finite_gives_nan_and_spares_the_others(build, special):
    up, down = float_weight(300, 130, 0.1), float_weight(130, 300, 0.1)
    x = torch.randn(67, 130)
    x[5, 129] = x[66, 0] = special
    for got in (
        int8_linear(x, up, activation="relu"),
        int8_feed_forward(x, up, None, down, None, activation="gelu"),
    ):
        assert got[[5, 66]].isnan().all()
        assert got.isfinite().all(1).sum() == 65
    images = int8_conv2d(
        x[4:6].view(2, 13, 2, 5), float_weight(8, 13 * 9, 0.5), 3, padding=1, activation="relu"
    )
    assert images[0].isfinite().all()
    assert images[1].isnan().all()


def test_zeros_and_extreme_magnitudes(build):
    weight, x = float_weight(20, 50, 0.5), torch.rand(4, 50) * 2 - 1
    weight = weight._replace(scales=weight.scales / 1000)
    sizes = torch.tensor([0, 1e-30, 1, 1e30])[:, None]
    got = int8_linear(x * sizes, weight)
    assert not got[0].any()
    assert relative_error(got[1:] / sizes[1:], x[1:] @ weight.to_dense().T) < 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_strides_and_empty_inputs(build, dtype):
    weight, x = float_weight(12, 40, 0.3), torch.randn(40, 6).to(dtype).T
    got = int8_linear(x, weight, torch.ones(12, dtype=dtype))
    assert got.dtype is dtype
    assert relative_error(got.float(), int8_linear(x.float(), weight) + 1) < 0.01
    assert int8_linear(x[:0], weight).shape == (0, 12)
    assert int8_linear(x[:, :0], as_weight(torch.ones(3, 0)), torch.ones(3)).eq(1).all()
    assert int8_conv2d(x.new_ones(0, 10, 4, 4), weight, 2).shape == (0, 12, 3, 3)


@pytest.fixture(params=["amx", "gpu"])
def library(request, monkeypatch):
    """Sends products to torch's dense int8, as a CPU with AMX or a GPU would, and counts them."""
    calls = []
    back_end = cpu if request.param == "amx" else gpu
    monkeypatch.setattr(
        back_end, "int8_matmul", lambda *args, **out: calls.append(1) or int8_matmul(*args, **out)
    )
    monkeypatch.setattr(cpu, "has_amx", lambda: True)
    monkeypatch.setattr(
        op,
        "backend_module",
        lambda x: "reference" if chosen_backend() == "reference" else back_end.__name__[-3:],
    )
    return calls


@pytest.mark.parametrize("density", [0.3, 1])
def test_the_library_routes_agree_with_the_reference(library, density):
    up, down, x = float_weight(70, 45, density, True), float_weight(45, 70, density), torch.randn(131, 45)
    x[3, 0] = torch.inf
    bias, norms = torch.randn(70), {"norm_before": Norm(), "norm_after": Norm(centered=False)}
    filters, images = float_weight(7, 45, density), torch.randn(2, 5, 6, 6)

    def results():
        yield int8_linear(x, up, bias, activation="gelu")
        yield int8_feed_forward(x, up, bias, down, None, activation="relu", residual=x, **norms)
        yield int8_conv2d(images, filters, 3, None, 2, 1)

    got = list(results())
    assert len(library) >= 3
    with use_backend("reference"):
        for mine, expected in zip(got, results(), strict=True):
            assert mine.isnan().equal(expected.isnan())
            assert relative_error(mine.nan_to_num(), expected.nan_to_num()) < 1e-3


def test_a_layer_follows_every_change_to_its_state():
    layer, x = QuantizedLinear(60, 30, dtype=torch.bfloat16), torch.randn(4, 60)
    changes = [
        lambda: layer.set_weight(float_weight(30, 60, 0.2)),
        lambda: layer.values.neg_(),
        lambda: layer.scales.data.mul_(2),
        lambda: layer.bias.data.add_(1),
        lambda: layer.float(),
        lambda: layer.load_state_dict(layer.state_dict() | {"values": layer.values // 2}),
    ]
    with torch.no_grad():
        for change in changes:
            layer(x)
            change()
            assert layer(x).equal(int8_linear(x, layer.int8_weight, layer.bias))


def test_a_plan_follows_writes_to_its_values():
    weight, x = float_weight(30, 60, 0.2), torch.randn(4, 60)
    before = int8_linear(x, weight)
    weight.values.neg_()
    assert int8_linear(x, weight).equal(-before)


@pytest.mark.parametrize(("name", "place", "value"), [("col", 3, 60), ("col", 0, -1), ("crow", 2, 10**6)])
def test_a_damaged_pattern_is_refused(name, place, value):
    weight = float_weight(30, 60, 0.2)
    getattr(weight.pattern, name)[place] = value
    with pytest.raises(IndexError, match="pattern"):
        int8_linear(torch.randn(4, 60), weight)


def test_a_sum_that_could_overflow_is_refused():
    with pytest.raises(ValueError, match="overflow"):
        int8_linear(torch.ones(70_000), as_weight(torch.full((1, 70_000), 127)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": torch.ones(2, 5)}, r"x must have shape \(..., 6\)"),
        ({"bias": torch.ones(5)}, r"bias must have shape \(4,\)"),
        ({"activation": "swish"}, "activation must be one of"),
        ({"residual": torch.ones(4)}, "residual must have the output's shape"),
        ({"norm_after": Norm(torch.ones(6))}, r"norm's weight must have shape \(4,\)"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        int8_linear(**{"x": torch.ones(2, 6), "weight": float_weight(4, 6, 1)} | options)


def test_backward_raises_also_when_compiled_or_prepared():
    weight, x = float_weight(4, 6, 0.5), torch.randn(2, 6, requires_grad=True)
    compiled = torch.compile(lambda x: int8_linear(x, weight), fullgraph=True, backend="aot_eager")
    for product in compiled, prepared(int8_linear, weight):
        out = product(x)
        assert out.equal(int8_linear(x, weight))
        with pytest.raises(RuntimeError, match="for inference"):
            out.sum().backward()


def test_a_prepared_product_serves_many_threads_and_shapes():
    weight = float_weight(600, 40, 0.2)
    product, results = prepared(int8_linear, weight, activation="relu"), {}
    inputs = [torch.randn(count, 40) for count in (1, 70, 70, 90)]

    def work(index):
        results[index] = [product(inputs[index]) for _ in range(5)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for index, x in enumerate(inputs):
        assert all(each.equal(int8_linear(x, weight, activation="relu")) for each in results[index])
    with pytest.raises(ValueError, match="residual must have"):
        product(inputs[0], torch.ones(600))


def test_memory_is_used_again_only_after_its_last_view():
    first = buffers.recycled_empty(300, 400)
    address, view = first.data_ptr(), first[1]
    del first
    second = buffers.recycled_empty(300, 400)
    assert second.data_ptr() != address
    del view
    assert buffers.recycled_empty(301, 400).data_ptr() == address
