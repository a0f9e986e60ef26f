"""Every layer under `torch.compile` and `torch.export`, against its eager call."""

import copy
import io

import pytest
import torch
import torch._inductor.config
from torch import nn
from torch.testing import assert_close

from .layers import LAYERS, every_device, mask_at_random, train_step

pytestmark = every_device
every_layer = pytest.mark.parametrize("name", LAYERS)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_trains_as_in_eager_with_one_compilation(model, draw_input, backend):
    eager, compiled = copy.deepcopy(model), torch.compile(model, fullgraph=True, backend=backend)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, eager)]
    for step in range(3):
        x = draw_input()
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_close(train_step(model, x, compiled, step), train_step(eager, x, seed=step))
        for each, optimizer in zip((model, eager), optimizers, strict=True):
            optimizer.step()
            torch.manual_seed(100 + step)
            for layer in each.modules():
                if hasattr(layer, "straight_through"):
                    mask_at_random(layer)
    assert_close(model.state_dict(), eager.state_dict())


@every_layer
def test_compile(name, where):
    entry = LAYERS[name]
    assert_trains_as_in_eager_with_one_compilation(
        entry.used(where), lambda: torch.randn(entry.shape, device=where), "aot_eager"
    )


class SideBySide(nn.ModuleList):
    def forward(self, inputs):
        return torch.cat([model(x).flatten() for model, x in zip(self, inputs, strict=True)])


def test_inductor_on_all_layers_in_one_graph(where):
    entries = LAYERS.values()
    with torch._inductor.config.patch(fallback_random=True):  # or it draws other seeds than eager does
        assert_trains_as_in_eager_with_one_compilation(
            SideBySide(entry.used(where) for entry in entries),
            lambda: [torch.randn(entry.shape, device=where) for entry in entries],
            "inductor",
        )


@every_layer
def test_export_with_any_batch_survives_a_file_and_has_gradients(name, where):
    model, shape = LAYERS[name].used(where).eval(), LAYERS[name].shape
    program = torch.export.export(
        model, (torch.randn(shape, device=where),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    x = torch.randn(37, *shape[1:], device=where)
    assert_close(train_step(loaded, x), train_step(model, x))
