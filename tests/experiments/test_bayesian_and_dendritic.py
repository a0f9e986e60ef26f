import pytest
import torch

from sparsecl_kernels.benchmarks.cases.dendritic import dendrites_race
from sparsecl_kernels.experiments.learners.dendrites import DendriticRecipe
from sparsecl_kernels.experiments.run.runner import Request, Run

from .files import arrays, write_npz

SMALL = {"hidden": "96", "epochs": "4", "batch": "48", "lr": "0.02"}
SETTINGS = {
    "ucb": {"fewest_steps": "30", "first_lr": "0.02"},
    "ucb-prune": {"fewest_steps": "30"},
    "dendrites": {},
}


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("method", SETTINGS)
def test_each_learner_keeps_two_tasks_and_resumes(method, plain, tmp_path):
    data = write_npz(tmp_path / "toy.npz", *arrays())
    request = Request(method, "permuted", 2, data, settings=SMALL | SETTINGS[method], plain=plain)
    first = Run(request, tmp_path / "out")
    result = first.finish()
    assert result["accuracy"] > 0.9
    assert result["task_given"] is (method != "dendrites")
    models = (each.learner.finished_model() for each in (first, Run(request, tmp_path / "out", resume=True)))
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def test_the_dendrites_baseline_takes_the_same_steps():
    dendrites_race(DendriticRecipe(hidden=(60, 40), batch=16), 3, False, torch.device("cpu")).verify()
