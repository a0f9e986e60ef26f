import pytest
import torch

from sparsecl_kernels.experiments.run import folder
from sparsecl_kernels.experiments.run import metrics as measures
from sparsecl_kernels.experiments.run.runner import Request, Run

from .files import arrays, write_npz

SMALL = {"hidden": "48", "steps": "60", "batch": "32"}
SUPSUP = SMALL | {"outputs": "24", "lr": "0.01"}
IN_TURN = {"hidden": "48,48", "epochs": "5", "batch": "32", "lr": "0.02"}
RUNS = {
    "GNu": ("supsup", "permuted", SUPSUP),
    "NNs": ("supsup", "permuted", SUPSUP | {"protocol": "NNs"}),
    "transfer": ("supsup", "split", SUPSUP | {"protocol": "GG", "transfer": "true", "channels": "4"}),
    "edge-popup": ("edge-popup", "split", SMALL),
    "piggyback": ("piggyback", "split", SMALL | {"lr": "0.01"}),
    "joint": ("joint", "split", IN_TURN),
    "replay": ("replay", "incremental", IN_TURN | {"capacity": "40", "epochs": "10"}),
    "stream": ("mas", "permuted", IN_TURN | {"boundaries": "false", "epochs": "10", "lr": "0.003"}),
    "adam": ("supsup", "split", SUPSUP | {"protocol": "GG", "optimizer": "adam", "erdos_renyi": "8"}),
    "si": ("si", "split", IN_TURN | {"strength": "1"}),
    "selfless": ("selfless", "split", IN_TURN),
    "clnp": ("clnp", "split", IN_TURN | {"recruits": "10", "margin": "1e-9", "retraining": "5"}),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_npz(tmp_path_factory.mktemp("data") / "toy.npz", *arrays(classes=8))


def request_for(name, data, plain=False, **changes):
    method, scenario, settings = RUNS[name]
    return Request(method, scenario, 4, data, settings=settings | changes, plain=plain)


@pytest.mark.parametrize("name", RUNS)
def test_a_method_learns_and_resumes_as_if_unbroken(name, data, tmp_path, monkeypatch):
    request = request_for(name, data)
    whole = Run(request, tmp_path / "whole").finish()
    assert min(whole["accuracy_when_learned"]) > 0.9
    assert [len(row) for row in whole["accuracy_matrix"]] == [1, 2, 3, 4]
    assert whole["forgetting"] == 0 or name in ("edge-popup", "joint", "replay", "stream", "si", "selfless")
    assert whole["task_given"] == (name not in ("GNu", "NNs", "edge-popup", "replay", "stream"))
    assert whole.get("masks", 4) == whole.get("tasks_found", 4) == 4

    write, written = folder.write, set()

    def fill_the_disk(checkpoint, path):
        """Each task's file fails once, after that task's state has been written."""
        if path.parent.name == "tasks" and path not in written:
            written.add(path)
            raise OSError("no space left")
        write(checkpoint, path)

    monkeypatch.setattr(folder, "write", fill_the_disk)
    for finished in range(4):
        with pytest.raises(OSError, match="no space"):
            Run(request, tmp_path / "broken", resume=True).finish()
        assert len(list((tmp_path / "broken" / "tasks").iterdir())) == finished
    for _ in range(2):  # the second finds nothing left to do
        assert (
            Run(request, tmp_path / "broken", resume=True).finish()["accuracy_matrix"]
            == whole["accuracy_matrix"]
        )
        models = [folder.read(tmp_path / each / "model.safetensors").tensors for each in ("whole", "broken")]
        torch.testing.assert_close(*models, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("GNu", {}), ("edge-popup", {}), ("piggyback", {}), ("clnp", {})],
)
def test_the_plain_baselines_learn_too(name, changes, data, tmp_path):
    result = Run(request_for(name, data, plain=True, **changes), tmp_path).finish()
    assert min(result["accuracy_when_learned"]) > 0.9


@pytest.mark.parametrize("mode", ["auto", "one-shot", "binary"])
def test_plain_supsup_finds_the_tasks_that_the_kernels_find(mode, data, tmp_path):
    ours, plain = (
        Run(request_for("GNu", data, each, mode=mode), tmp_path / str(each)).learner for each in (False, True)
    )
    layers = list(ours.supsup.model)[1::2]
    for layer, twin in zip(layers, plain.layers, strict=True):
        twin.weight.copy_(layer.weight_orig)
    for _ in range(4):
        ours.supsup.begin_task()
        plain.keep({str(depth): layer.mask.to_bool() for depth, layer in enumerate(layers)})
        ours.supsup.end_task()
    found = [
        [each._infer(x) for x in torch.randn(12, 2, 1, 8, 8, generator=torch.manual_seed(0))]
        for each in (ours, plain)
    ]
    assert found[0] == found[1]
    assert len(set(found[0])) > 1


def test_a_layer_keeps_weights_in_proportion_to_its_sides(data, tmp_path):
    layers = list(Run(request_for("adam", data), tmp_path).learner.supsup.model)[1::2]
    assert [layer.density for layer in layers] == [8 * (64 + 48) / (64 * 48), 0.5]


def test_a_wrong_task_scores_nothing_in_gnu_and_may_in_gns(data, tmp_path):
    results = {}
    for protocol in "GNu", "GNs":
        run = Run(request_for("GNu", data, protocol=protocol), tmp_path / protocol)
        run.learner.supsup.infer_task = lambda x: 0
        results[protocol] = run.finish()
    assert results["GNu"]["accuracy_matrix"][-1][1:] == [0, 0, 0]
    assert results["GNu"]["wrong_task"] == 0.75
    assert results["GNs"]["accuracy"] > results["GNu"]["accuracy"]


def test_forgetting_worked_by_hand():
    summary = measures.History([[0.8], [0.9, 0.7], [0.5, 0.6, 1.0]]).summary()
    assert summary["accuracy"] == pytest.approx(0.7)
    assert summary["forgetting"] == pytest.approx((0.4 + 0.1) / 2)
    assert summary["backward_transfer"] == pytest.approx(-(0.3 + 0.1) / 2)


def test_a_long_run_tests_every_task_only_now_and_then():
    rows = [[1 - number / 100] * len(measures.tested_after(number, 30)) for number in range(30)]
    summary = measures.History(rows).summary()
    assert [len(row) for row in summary["accuracy_matrix"]] == [1, 10, 30]
    assert summary["forgetting"] == pytest.approx(0.15)
