"""Settings given as NumPy numbers, tensors or things that are no number."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sparsecl_kernels as sk

BUILDERS = {
    "density": lambda half: sk.nn.SparseLinear(4, 4, density=half),
    "percent_on": lambda half: sk.nn.KWinners2d(2, half),
    "k_inference_factor": lambda half: sk.nn.KWinners2d(2, 0.5, half),
    "temperature": lambda half: sk.nn.L0Linear(4, 4, temperature=half),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_other_kinds_of_number_serve_as_floats_do(name):
    x, layers = torch.randn(3, 2, 4, 4), []
    for half in 0.5, torch.tensor(0.5), np.float32(0.5):
        torch.manual_seed(0)
        layers.append(BUILDERS[name](half).eval())
    assert_close(layers[1](x), layers[0](x))
    assert_close(torch.compile(layers[2], fullgraph=True, backend="eager")(x), layers[0](x))


@pytest.mark.parametrize("bad", ["0.5", None, True, torch.ones(2), torch.tensor(0.5, requires_grad=True)])
@pytest.mark.parametrize("name", BUILDERS)
def test_what_is_no_number_is_named(name, bad):
    with pytest.raises(TypeError, match=f"^{name} must be a number"):
        BUILDERS[name](bad)


@pytest.mark.parametrize("function", [sk.functional.hard_concrete, sk.functional.expected_l0])
def test_a_learned_temperature_is_refused_and_not_left_without_a_gradient(function):
    with pytest.raises(TypeError, match="gets no gradient"):
        function(torch.zeros(3), temperature=torch.tensor(0.5, requires_grad=True))
