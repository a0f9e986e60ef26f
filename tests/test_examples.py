import re
import runpy
import sys
from pathlib import Path

import pytest

from .cli.test_compress import saved

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_speed_up_a_pruned_model(run_example, tmp_path):
    dense, texts = saved("distilbert", tmp_path)
    options = "--model", dense, "--density", 0.3, "--steps", 2, "--out", tmp_path / "out"
    out = run_example("speed_up_a_pruned_model.py", texts, *options)
    assert out.count(" sparse ") >= 6
    by_magnitude, from_data, _ = map(float, re.findall(r"relative error ([\d.e-]+)", out))
    assert from_data < by_magnitude
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_prune_while_training(run_example):
    out = run_example("prune_while_training.py", "--width", 100, "--steps", 200)
    assert out.count("density=0.1)") == 3
    assert float(out.split()[-1]) > 0.9
