"""Every method, run briefly from end to end on a GPU. On the CPU, `-m slow` checks these tests themselves."""

from dataclasses import fields, replace

import pytest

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
