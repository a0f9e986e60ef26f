import pytest
import torch

import sparsecl_kernels as sk
from sparsecl_kernels.functional import k_winners


def test_the_profiler_sees_ops():
    with torch.profiler.profile() as profile:
        k_winners(torch.randn(4, 8), 2)
    assert "sparsecl::k_winners" in [event.name for event in profile.events()]


def test_a_lazily_negated_tensor_keeps_its_sign():
    x = torch.complex(torch.zeros(1), torch.ones(1)).conj().imag
    assert x.is_neg()
    assert k_winners(x, 1).item() == -1


@pytest.mark.parametrize("recording", [False, True])
def test_the_registered_op_records_and_negates_as_torch_would(recording):
    x = torch.complex(torch.zeros(2), torch.tensor([1.0, 2.0])).conj().imag
    for given in x.requires_grad_(), x.detach().resolve_neg().requires_grad_():
        with torch.set_grad_enabled(recording):
            out = torch.ops.sparsecl.k_winners(given, None, 1, 0, 1, False, False)[0]
        assert out.tolist() == [-1, 0]
        assert out.requires_grad == recording


@pytest.mark.parametrize("kind", ["sparse", "masked"])
@pytest.mark.parametrize("shape", [(6,), (2, 6), (2, 3, 6), (2, 6, 5, 5)])
def test_vmap_over_inputs_makes_one_product_and_over_weights_one_each(kind, shape):
    dense = torch.nn.Conv2d(6, 4, 3) if len(shape) == 4 else torch.nn.Linear(6, 4)
    model, xs = sk.sparsify_(torch.nn.Sequential(dense), 0.5, to=kind), torch.randn(*shape, 3)
    with sk.trace_routes() as choices:
        got = torch.vmap(model, -1)(xs)
    assert len(choices) == 1
    torch.testing.assert_close(got, torch.stack([model(x) for x in xs.unbind(-1)]))

    def run(parameters, x):
        return torch.func.functional_call(model, parameters, x)

    stacks = {name: torch.randn(3, *each.shape) for name, each in model.named_parameters()}
    each = [run({name: stack[i] for name, stack in stacks.items()}, xs[..., i]) for i in range(3)]
    torch.testing.assert_close(torch.vmap(run, (0, -1))(stacks, xs), torch.stack(each))
