import io
import json

import pytest
from rich.console import Console

from sparsecl_kernels.benchmarks import suite
from sparsecl_kernels.cli import suite as command
from sparsecl_kernels.ops.dense.libraries import has_onednn

from ..experiments.files import arrays, write_npz


def test_a_suite_that_names_no_method_takes_those_that_suit_it():
    usual = suite.usual_methods(None, None, {})
    assert {"supsup", "dpf", "clnp", "temporal-memory"} <= set(usual)
    assert not {"oml", "maml"} & set(usual)
    assert suite.usual_methods("omniglot", None, {}) == ["oml", "anml"]
    assert not {"dpf", "temporal-memory"} & set(suite.usual_methods("split-mnist", 3, {}))
    assert suite.usual_methods(None, None, {"anchors": "each"}) == ["ewc", "si", "mas"]
    with pytest.raises(ValueError, match="has the settings speed"):
        suite.usual_methods(None, None, {"speed": "3"})


def test_it_goes_on_past_a_method_that_cannot_and_shows_each_ones_costs(tmp_path, monkeypatch):
    def run_here(request, side, out):
        if request.method == "ewc":
            raise ValueError("too few classes")
        return suite.finish_side(request, side, out)

    screen = Console(file=io.StringIO(), width=110)
    monkeypatch.setattr("sparsecl_kernels.cli.terminal.console", lambda **_: screen)
    monkeypatch.setattr(suite, "run_side", run_here)
    monkeypatch.setattr(suite, "usual_methods", lambda *_: ["finetune", "ewc", "clnp", "dendrites"])
    data = write_npz(tmp_path / "toy.npz", *arrays())
    command(None, "permuted", 2, data, out=tmp_path, assignments=["hidden=320,320", "epochs=1"])
    results, shown = json.loads((tmp_path / "suite.json").read_text()), screen.file.getvalue()
    assert list(results["finetune"]) == ["kernels"]
    assert list(results["dendrites"]) == list(suite.SIDES[: 2 + has_onednn()])
    assert results["clnp"]["kernels"]["mask_bytes"] == 2 * (320 + 320) / 8
    for text in (
        "the task given",
        "the task not given",
        "inference on one task",
        "160 B",
        "ewc did not finish",
    ):
        assert text in shown
    assert (tmp_path / "suite.png").read_bytes().startswith(b"\x89PNG")


def test_a_method_leads_with_its_ratio_to_the_best_baseline_of_each_cost():
    shared = {"scenario": "mnist", "tasks": 1, "accuracy": 0.5, "forgetting": 0}
    costs = {"kernels": (2, 4), "plain": (10, 6), "oneDNN": (5, 12)}
    sides = {side: shared | {"train_seconds": each[0], "seconds": each[1]} for side, each in costs.items()}
    (screen := Console(file=io.StringIO(), width=110)).print(*suite.comparison({"dpf": sides}))
    (row,) = (line.split() for line in screen.file.getvalue().splitlines() if "dpf" in line)
    assert row[:3] == ["dpf", "over", "best"]
    assert [float(each.removesuffix("x")) for each in row[3:]] == [2.5, 1.5]
