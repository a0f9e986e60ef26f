import copy

import pytest
import torch
from torch.autograd import gradgradcheck
from torch.testing import assert_close

import sparsecl_kernels as sk
from sparsecl_kernels.nn import DendriticLinear


def layer_of(inputs=20, outputs=7, **options):
    return DendriticLinear(inputs, outputs, **{"segments": 3, "context_features": 4, **options})


def formula(layer, x, context):
    responses = (layer.segments * context[..., None, None, :]).sum(-1)
    highest, lowest = responses.amax(-1), responses.amin(-1)
    return (x @ layer.synapses.weight + layer.bias) * torch.where(
        highest > -lowest, highest, lowest
    ).sigmoid()


def test_the_strongest_segment_gates_with_its_sign_and_alone_gets_a_gradient():
    layer = DendriticLinear(1, 3, False, segments=2, context_features=2, density=1)
    layer.synapses.values.data.fill_(2)
    layer.segments.data = torch.tensor([[[1.0, 0], [0, -1]], [[3, 0], [0, 1]], [[2, 0], [0, -1]]])
    out = layer(torch.tensor([5.0]), torch.tensor([1.0, 2]))  # responses: 1, -2; 3, 2; and a tie, 2, -2
    assert_close(out, 10 * torch.tensor([-2.0, 3, 2]).sigmoid())
    out.sum().backward()
    assert layer.segments.grad.any(-1).tolist() == [[False, True], [True, False], [True, False]]


@pytest.mark.parametrize("contexts", [(), (2, 3), (2, 1)])
@pytest.mark.parametrize("active", [None, 2, 15])
def test_outputs_and_gradients_follow_the_formula(contexts, active):
    layer = layer_of()
    x, context = torch.randn(2, 3, 20, requires_grad=True), torch.randn(*contexts, 4, requires_grad=True)
    given = x if active is None else sk.functional.select_winners(x, active)
    dense = x if active is None else sk.functional.k_winners(x, active)
    outs, inputs = (layer(given, context), formula(layer, dense, context)), [x, context, *layer.parameters()]
    assert_close(*outs)
    assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in outs))


def test_with_k_the_gated_outputs_compete():
    layer, x, context = layer_of(k=2), torch.randn(5, 20), torch.randn(4)
    assert_close(layer(x, context).to_dense(), sk.functional.k_winners(formula(layer, x, context), 2))


def test_second_derivatives():
    layer = layer_of(6, 3, dtype=torch.float64)
    inputs = [torch.randn(2, size, dtype=torch.float64, requires_grad=True) for size in (6, 4)]
    assert gradgradcheck(lambda x, context: layer(sk.functional.select_winners(x, 1), context), inputs)


def test_weights_are_sparse_and_scaled_to_the_active_inputs():
    layer = layer_of(200, 100, density=0.2, input_density=0.1)
    assert layer.synapses.values.shape == (4000,)
    assert layer.synapses.values.abs().max().item() == pytest.approx((200 * 0.2 * 0.1) ** -0.5, rel=0.01)


def test_the_tools_for_whole_models_leave_it_whole():
    model = torch.nn.ModuleList([layer_of(), torch.nn.Linear(7, 7)])
    before = copy.deepcopy(model[0].state_dict())
    assert_close(sk.densify_(sk.sparsify_(model, 0.5))[0].state_dict(), before)


@pytest.mark.parametrize(
    ("x", "context", "error", "message"),
    [
        (torch.zeros(2, 20), None, ValueError, "context must be given"),
        (torch.zeros(2, 20), torch.zeros(5), ValueError, r"context must have shape \(\.\.\., 4\)"),
        (
            torch.zeros(2, 20),
            torch.zeros(3, 4),
            ValueError,
            r"leading dimensions, \(2,\); got shape \(3, 4\)",
        ),
        (torch.zeros(20), torch.zeros(3, 4), ValueError, "context must be one vector"),
        (torch.zeros(20), torch.zeros(4).double(), TypeError, "context must be torch.float32"),
        (torch.zeros(2, 19), torch.zeros(4), ValueError, r"x must have shape \(\.\.\., 20\)"),
        (sk.Winners(torch.ones(1), torch.tensor([0]), 19), torch.zeros(4), ValueError, "width 20; got 19"),
    ],
)
def test_bad_input_is_named(x, context, error, message):
    with pytest.raises(error, match=message):
        layer_of()(x, context)


@pytest.mark.parametrize("bad", [{"segments": 0}, {"k": 8}, {"density": 2}, {"input_density": 0}])
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} must be"):
        layer_of(**bad)
