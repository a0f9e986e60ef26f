import io
import json

import pytest
from rich.console import Console

from sparsecl_kernels.benchmarks import suite
from sparsecl_kernels.cli import suite as command
from sparsecl_kernels.experiments.run.runner import Run

from ..experiments.files import arrays, write_npz


def test_a_suite_that_names_no_method_takes_those_that_suit_it():
    usual = suite.usual_methods(None, None, {})
    assert {"supsup", "dpf", "clnp", "temporal-memory"} <= set(usual)
    assert "oml" not in usual
    assert suite.usual_methods("omniglot", None, {}) == ["oml", "anml"]
    assert not {"dpf", "temporal-memory"} & set(suite.usual_methods("split-mnist", 3, {}))
    assert suite.usual_methods(None, None, {"anchors": "each"}) == ["ewc", "si", "mas"]
    with pytest.raises(ValueError, match="has the settings speed"):
        suite.usual_methods(None, None, {"speed": "3"})


def test_it_goes_on_past_a_method_that_cannot_and_shows_each_ones_costs(tmp_path, monkeypatch):
    def run_here(request, side, out):
        if request.method == "ewc":
            raise ValueError("too few classes")
        return Run(suite.replace(request, plain=side == "plain"), out / f"{request.method}-{side}").finish()

    screen = Console(file=io.StringIO(), width=110)
    monkeypatch.setattr("sparsecl_kernels.cli.terminal.console", lambda **_: screen)
    monkeypatch.setattr(suite, "run_side", run_here)
    monkeypatch.setattr(suite, "usual_methods", lambda *_: ["finetune", "ewc", "clnp"])
    data = write_npz(tmp_path / "toy.npz", *arrays())
    command(None, "permuted", 2, data, out=tmp_path, assignments=["hidden=320,320", "epochs=1"])
    results, shown = json.loads((tmp_path / "suite.json").read_text()), screen.file.getvalue()
    assert (list(results["finetune"]), list(results["clnp"])) == (["kernels"], ["kernels", "plain"])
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
