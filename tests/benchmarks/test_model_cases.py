import copy

import pytest
import torch
from torch import nn

from sparsecl_kernels.baselines.models import to_csr_
from sparsecl_kernels.benchmarks.cases import models

from ..models.support import hugging_face, pruned_copy

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")


@pytest.mark.parametrize("case", models.CASES, ids=lambda case: case.label)
def test_each_case_passes_its_check_on_a_tiny_model(case, monkeypatch):
    build, _ = hugging_face("resnet" if "ResNet" in case.label else "distilbert")
    monkeypatch.setattr(models, "_pretrained", lambda name, device: build().base_model)
    race = case.build(torch.device("cpu"))
    race.verify()
    for name, run in race.baselines.items():
        out = run()
        if name in ("CSR", "oneDNN"):
            torch.testing.assert_close(out, race.ours())


@torch.no_grad()
def test_the_csr_baseline_gives_the_dense_answer():
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 1, 2, bias=False), nn.Conv2d(8, 4, 1), nn.Linear(4, 5)
    dense, x = pruned_copy(nn.Sequential(*layers), 0.5), torch.randn(2, 3, 11, 15)
    torch.testing.assert_close(to_csr_(copy.deepcopy(dense))(x), dense(x))
