import copy
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sparsecl_kernels as sk
from sparsecl_kernels.compress import distill

from ..models.support import hugging_face
from .test_one_shot import deep, rows, same_state


def pair():
    dense = deep()
    return sk.sparsify_(copy.deepcopy(dense), 0.4), dense


@pytest.mark.parametrize(
    "source",
    [
        list,
        iter,
        itertools.cycle,
        lambda data: DataLoader(TensorDataset(torch.cat(data)), 3),
        lambda data: data[:1],
    ],
)
def test_it_nears_the_teacher_from_any_iterable_and_keeps_the_pattern(source):
    (model, dense), test = pair(), rows()
    teacher, mask, before = (
        copy.deepcopy(dense.state_dict()),
        model[0].pattern.to_mask(),
        sk.compare(model, dense, test),
    )
    assert sk.distill_(model, dense, source(rows()), steps=45, lr=0.05) is model
    assert sk.compare(model, dense, test).relative_error < 0.8 * before.relative_error
    assert model[0].pattern.to_mask().equal(mask)
    assert same_state(dense, teacher)
    assert model.training
    assert all(each.grad is None for each in [*model.parameters(), *dense.parameters()])


def test_hidden_states_train_layers_that_the_output_ignores():
    model, dense = pair()
    for each in model, dense:
        each[6] = nn.Linear(24, 3).requires_grad_(False)
        each[6].weight.zero_(), each[6].bias.fill_(1)
    before = sk.compare(model[:5], dense[:5], rows()).relative_error
    sk.distill_(model, dense, rows(), steps=40, lr=0.05)
    assert sk.compare(model[:5], dense[:5], rows()).relative_error < 0.7 * before
    assert not model[6].weight.any()


@pytest.mark.filterwarnings("ignore:sparsify_")
@pytest.mark.parametrize(("name", "dtype"), [("gpt2", torch.float32), ("distilbert", torch.bfloat16)])
def test_hugging_face_models(name, dtype):
    build, inputs = hugging_face(name)
    dense = build().to(dtype)
    model = sk.sparsify_(copy.deepcopy(dense), 0.2)
    before = sk.compare(model, dense, [inputs]).relative_error
    sk.distill_(model, dense, [inputs], steps=20, lr=0.05)
    assert sk.compare(model, dense, [inputs]).relative_error < 0.9 * before
    assert model.get_input_embeddings().weight.equal(dense.get_input_embeddings().weight)


@pytest.mark.parametrize("options", [{"steps": 10, "lr": 1e4}, {"steps": 0}, {"seconds": 0}])
def test_it_never_ends_worse_than_it_began(options):
    model, dense = pair()
    state = copy.deepcopy(model.state_dict())
    assert same_state(sk.distill_(model, dense, rows(), **options), state)


def test_a_budget_in_seconds_ends_the_run(monkeypatch):
    (model, dense), calls = pair(), []
    monkeypatch.setattr(distill.time, "monotonic", lambda: len(calls))
    model.register_forward_hook(lambda *_: calls.append(1) if torch.is_grad_enabled() else None)
    sk.distill_(model, dense, rows(), seconds=7, steps=100)
    assert len(calls) == 7


def test_an_interrupted_run_resumes_to_the_same_model(monkeypatch, tmp_path):
    (start, dense), data, calls = pair(), rows(9), itertools.count()
    monkeypatch.setattr(distill, "_SECONDS_BETWEEN_SAVES", 0)

    def run(model, **options):
        torch.manual_seed(0)
        return sk.distill_(model, dense, data, steps=20, lr=0.05, **options)

    def interrupt(*_):
        if next(calls) == 17:
            raise KeyboardInterrupt

    interrupted, path = copy.deepcopy(start), tmp_path / "new" / "progress.pt"
    interrupted.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(interrupted, checkpoint=path)
    assert 0 < torch.load(path)["progress"]["steps"] < 20
    wanted = run(copy.deepcopy(start)).state_dict()
    assert same_state(run(copy.deepcopy(start), checkpoint=path), wanted)
    longer = sk.distill_(copy.deepcopy(start), dense, data, steps=40, lr=0.05, checkpoint=path)
    assert not same_state(longer, wanted)
    with pytest.raises(ValueError, match="another model"):
        run(pair()[0], checkpoint=path)


def test_mistakes_are_named():
    model, dense = pair()
    for arguments, message in [
        ((model, model, rows()), "deepcopy"),
        ((copy.deepcopy(model).requires_grad_(False), dense, rows()), "requires_grad_"),
        ((model, dense[:5], rows()), "one shape"),
        ((model, dense, []), "at least one batch"),
        ((model, dense, [torch.full((2, 24), torch.nan)]), "finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            sk.distill_(*arguments, steps=1)


RANK = """
import copy, torch, torch.distributed as dist, sparsecl_kernels as sk
from tests.compress.test_one_shot import deep, rows
dist.init_process_group("gloo")
torch.manual_seed(0)
dense = deep()
torch.manual_seed(dist.get_rank())
model, data = copy.deepcopy(dense), rows(4 + 3 * dist.get_rank())
sk.sparsify_(model, 0.2, data=data, scope="global")
before = sk.compare(model, dense, data).relative_error
sk.distill_(model, dense, data, steps=60, seconds=500, lr=0.02)
assert sk.compare(model, dense, data).relative_error < before
states = [None, None]
dist.all_gather_object(states, model.state_dict())
torch.testing.assert_close(*states, atol=0, rtol=0)
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_ranks_with_their_own_data_and_patterns_train_one_model():
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launch, "--nproc-per-node=2", "--no-python", sys.executable, "-c", RANK]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])


class Returns(nn.Module):
    def __init__(self, *values):
        super().__init__()
        self.values = torch.tensor([values])

    def forward(self, attention_mask):
        return {"loss": torch.ones(()), "ids": torch.ones(2).long(), "logits": self.values}


def test_compare_by_hand():
    model, reference = Returns([3.0, 0], [0, 4], [9, 9]), Returns([0.0, 3], [0, 4], [-1, 5])
    report = sk.compare(model, reference, [{"attention_mask": torch.tensor([[1, 1, 0]])}] * 2)
    assert (report.rows, report.agreement, report.cosine) == (4, 0.5, pytest.approx(0.5))
    assert report.relative_error == pytest.approx(18**0.5 / 5)
    assert str(report) == "top-1 agreement 50.0%, relative error 0.849, cosine 0.5000, over 4 rows"
    broken = sk.compare(Returns([torch.nan, 0]), Returns([1.0, 0]), [{"attention_mask": torch.ones(1, 1)}])
    assert broken.agreement == 0
