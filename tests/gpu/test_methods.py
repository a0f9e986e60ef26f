"""Every method, run briefly from end to end on a GPU. On the CPU, `-m slow` checks these tests themselves."""

import copy
from dataclasses import fields, replace

import pytest
import torch
from torch import nn

import sparsecl_kernels as sk
from sparsecl_kernels.experiments.learners import METHODS, learner_class
from sparsecl_kernels.experiments.run.runner import Request, Run

from ..experiments.files import arrays, write_npz
from ..experiments.test_omniglot import request_for, unpacked  # noqa: F401

pytestmark = pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.cuda)]
)
BRIEF = {"steps": "150", "batch": "32", "fewest_steps": "100", "rounds": "2", "augment": "false"}
ON_OMNIGLOT = [name for name in METHODS if "omniglot" in learner_class(name).only_scenarios]


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ON_OMNIGLOT])
def test_a_method_learns(method, where, tmp_path):
    kind, data = learner_class(method), write_npz(tmp_path / "toy.npz", *arrays(train=960))
    settings = {each.name: BRIEF[each.name] for each in fields(kind.Settings) if each.name in BRIEF}
    source = (None, 2, None) if kind.only_scenarios else ("split", None, data)
    result = Run(Request(method, *source, device=where, settings=settings), tmp_path / "run").finish()
    assert result["device"] == where
    assert min(result["accuracy_when_learned"]) > 0.8


@pytest.mark.parametrize("method", ON_OMNIGLOT)
def test_a_meta_learner_learns(method, where, unpacked, tmp_path):  # noqa: F811
    request = replace(request_for(method, unpacked), device=where)
    assert Run(request, tmp_path).finish()["accuracy_by_head"]["mean"]["seen"] > 0.9


@pytest.mark.parametrize("structure", [None, "2:4"])
def test_a_model_is_pruned_from_data_then_distilled(structure, where):
    dense = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).to(where).eval()
    data = list((torch.randn(48, 32, 24) @ torch.randn(24, 64)).to(where))

    def error(model):
        return float((model(data[0]) - dense(data[0])).detach().norm())

    by_magnitude, model = copy.deepcopy(dense), copy.deepcopy(dense)
    sk.sparsify_(by_magnitude, 0.1)
    sk.sparsify_(model, 0.1, data=data[1:], structure=structure)
    pruned = error(model)
    sk.distill_(model, dense, data[1:], steps=200)
    assert error(model) < pruned < error(by_magnitude)
