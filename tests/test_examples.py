import runpy
import sys
from pathlib import Path

import pytest

from .models.support import hugging_face

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_speed_up_a_pruned_model(run_example, tmp_path):
    hugging_face("distilbert")[0]().distilbert.save_pretrained(tmp_path)
    out = run_example("speed_up_a_pruned_model.py", "--model", tmp_path, "--tokens", 5)
    assert out.count(" sparse ") == 6
    assert "same outputs" in out


def test_prune_while_training(run_example):
    out = run_example("prune_while_training.py", "--width", 100, "--steps", 200)
    assert out.count("density=0.1)") == 3
    assert float(out.split()[-1]) > 0.9
