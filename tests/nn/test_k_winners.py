import copy
import io
import math
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sparsecl_kernels.nn import KWinners, KWinners2d, update_boost_strength

LAYERS = {
    "1d": (lambda **options: KWinners(20, 0.2, **options), (6, 20)),
    "global": (lambda **options: KWinners2d(10, 0.2, **options), (6, 10, 3, 5)),
    "local": (lambda **options: KWinners2d(10, 0.2, local=True, **options), (6, 10, 3, 5)),
}
each_layer = pytest.mark.parametrize(("make", "shape"), LAYERS.values(), ids=LAYERS)


def formula(layer, x, duty, share):
    ranks = x * torch.exp(-layer.boost_strength * duty)
    ranks = ranks if getattr(layer, "local", False) else ranks.flatten(1)
    indices = ranks.topk(round(ranks.shape[1] * share), 1).indices
    return x * torch.zeros_like(ranks).scatter(1, indices, 1).view_as(x)


def check_training(layer, x):
    duty, seen = torch.zeros_like(layer.duty_cycle), 0
    for _ in range(4):
        x = torch.randn_like(x)
        expected = formula(layer, x, layer.duty_cycle, 0.2)
        out = layer(x)
        assert torch.equal(out, expected)
        assert out.stride() == x.stride()
        seen += len(x)
        share = (expected > 0).float().mean([0, *range(2, x.dim())]).view_as(duty)
        duty += (share - duty) * min(1, len(x) / min(layer.duty_cycle_period, seen))
        torch.testing.assert_close(layer.duty_cycle, duty)
    assert layer.rows_seen == seen


@each_layer
@pytest.mark.parametrize("period", [4, 15])
def test_training_follows_the_formulas(device, make, shape, period):
    check_training(
        make(duty_cycle_period=period, boost_strength=3, device=device), torch.empty(shape).to(device)
    )


@pytest.mark.parametrize("local", [False, True])
def test_channels_last(device, local):
    x = torch.empty(3, 10, 3, 5, device=device, memory_format=torch.channels_last)
    check_training(KWinners2d(10, 0.2, local=local, device=device), x)


def test_wins_are_counted_across_threads(threaded):
    check_training(KWinners(300, 0.2), torch.empty(200, 300))
    check_training(KWinners2d(10, 0.2), torch.empty(1, 10, 101, 101))
    check_training(KWinners2d(40, 0.2, local=True), torch.empty(1, 40, 70, 70))


@each_layer
def test_evaluation_keeps_more_and_counts_nothing(make, shape):
    layer, x = make(), torch.randn(shape)
    layer(x)
    before = copy.deepcopy(layer.state_dict())
    assert torch.equal(layer.eval()(x), formula(layer, x, layer.duty_cycle, 0.3))
    torch.testing.assert_close(layer.state_dict(), before)


def test_leading_dimensions_are_rows():
    flat, nested, x = KWinners(8, 0.25), KWinners(8, 0.25), torch.randn(2, 3, 8)
    assert torch.equal(nested(x).flatten(0, 1), flat(x.flatten(0, 1)))
    assert nested(x[:0]).shape == (0, 3, 8)
    torch.testing.assert_close(nested.state_dict(), flat.state_dict())
    assert flat(x[0, 0]).count_nonzero() == 2
    assert KWinners2d(2, 0.25)(x).count_nonzero() == 12


def test_relu_and_inplace():
    x = torch.tensor([[-1.0, 3, -2, -4]])
    assert KWinners(4, 0.5, relu=True, inplace=True)(x) is x
    assert x.tolist() == [[0, 3, 0, 0]]


@each_layer
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_winners_and_counts_once(make, shape, reentrant):
    def train(run):
        torch.manual_seed(0)
        layer, x = make(boost_strength=20), torch.randn(shape, requires_grad=True)
        for _ in range(2):
            # Twice in a region and in three regions, all before any backward.
            outs = [run(lambda x: layer(layer(x.sin()).cos() * x).square(), x + shift) for shift in (0, 0, 1)]
            outs[1].sum().backward()
            (outs[0] + 2 * outs[2]).sum().backward()
        return x.grad, layer.state_dict()

    checkpointed = train(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    torch.testing.assert_close(checkpointed, train(lambda block, x: block(x)))


@each_layer
def test_compiled_training_matches_eager_without_recompiling(make, shape):
    torch.compiler.reset()
    eager, layer = make(), make()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for step in range(3):
        x = torch.randn(shape, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            outs = compiled(x), eager(x)
        torch.testing.assert_close(*[(out, torch.autograd.grad(out, x, x)) for out in outs])
        layer.update_boost_strength(), eager.update_boost_strength()
    torch.testing.assert_close(layer.state_dict(), eager.state_dict())


@each_layer
def test_export_func_grad_and_copies(make, shape):
    layer, x = make(), torch.randn(shape)
    layer(x)
    expected = copy.deepcopy(layer)(x)
    assert torch.equal(torch.func.grad(lambda x: layer(x).square().sum())(x), 2 * expected)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), expected)
    assert torch.equal(torch.export.export(layer.eval(), (x,)).module()(x), layer(x))


def test_an_export_with_a_dynamic_height_can_be_saved():
    layer, file = KWinners2d(2, 0.25, k_inference_factor=1).eval(), io.BytesIO()
    heights = ({2: torch.export.Dim("height", min=6, max=1000)},)
    torch.export.save(torch.export.export(layer, (torch.randn(1, 2, 6, 3),), dynamic_shapes=heights), file)
    loaded = torch.export.load(file).module()
    for height in range(6, 16):
        x = torch.rand(1, 2, height, 3) + 1
        assert loaded(x).count_nonzero() == layer(x).count_nonzero() == round(1.5 * height)


@pytest.mark.parametrize("percent_on", [0, 0.05, 0.1, 0.125, 0.3, 1])
def test_k_is_rounded_as_python_rounds(percent_on):
    for width in range(1, 61):
        layer, x = KWinners2d(1, percent_on, 1), torch.ones(1, 1, width)
        if k := round(width * percent_on):
            assert layer(x).count_nonzero() == k
        else:
            with pytest.raises(ValueError, match="at least one"):
                layer(x)


def test_evaluation_keeps_as_many_winners_as_nupic():
    x = torch.arange(1.0, 31).view(1, 30, 1, 1)
    assert KWinners2d(30, 0.1, local=True).eval()(x).count_nonzero() == 5  # round(30 * (0.1 * 1.5))


def test_a_layer_without_winners_is_refused():
    with pytest.raises(ValueError, match="at least one of the 10 units"):
        KWinners(10, 0.04)


def test_statistics_are_never_cast():
    layer = KWinners(8, 0.25, boost_strength=1.001).bfloat16().type(torch.float16)
    assert [each.dtype for each in layer.buffers()] == [torch.float32, torch.float32, torch.int64]
    assert layer.boost_strength == torch.tensor(1.001)
    for dtype in torch.bfloat16, torch.float64:
        assert layer(torch.randn(3, 8, dtype=dtype)).dtype == dtype


def test_a_state_dict_without_a_row_count_keeps_its_duty_cycle():
    layer = KWinners(4, 0.25, device="meta")
    layer.load_state_dict(
        {"duty_cycle": torch.full((4,), 0.25).half(), "boost_strength": torch.tensor(2.0)}, assign=True
    )
    layer(torch.tensor([[1.0, 0, 0, 0]]))
    torch.testing.assert_close(layer.duty_cycle, torch.tensor([0.25075, 0.24975, 0.24975, 0.24975]))


def test_boost_decay_and_entropy():
    model = nn.Sequential(KWinners2d(4, 0.25, boost_strength=2), nn.Flatten(), KWinners(24, 0.25))
    model(torch.randn(2, 4, 2, 3))
    model.apply(update_boost_strength)
    assert model[0].boost_strength == pytest.approx(1.8)
    for layer in model[::2]:
        layer.duty_cycle.fill_(0.25)
        bits = -24 * (0.25 * math.log2(0.25) + 0.75 * math.log2(0.75))
        assert layer.entropy() == pytest.approx(bits)
        assert layer.max_entropy() == pytest.approx(bits)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: KWinners(8, 10), "percent_on must be between 0 and 1"),
        (lambda: KWinners(8, 0.8), "k_inference_factor"),
        (lambda: KWinners(8, 0.1, boost_strength=-1), "boost_strength must be"),
        (lambda: KWinners(8, 0.1, duty_cycle_period=0), "duty_cycle_period must be at least 1"),
        (lambda: KWinners(8, 0.1)(torch.ones(8, 7)), r"x must have shape \(..., 8\)"),
        (lambda: KWinners2d(8)(torch.ones(2, 8)), "height, width"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
