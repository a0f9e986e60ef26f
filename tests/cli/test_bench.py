import json
import math

import pytest
import torch

from sparsecl_kernels.benchmarks import case as case_module
from sparsecl_kernels.benchmarks import cases
from sparsecl_kernels.benchmarks.case import Case, Race

ODD = r"[bold]$\x$ :smile: [/]"


def right(device):
    return Race(lambda: torch.ones(3), {"dense": lambda: torch.ones(3)}, nbytes={"ours": 160, "dense": 1000})


def wrong(device):
    return Race(lambda: torch.zeros(3), {"dense": lambda: torch.ones(3)})


def broken(device):
    raise RuntimeError("out of memory")


TABLE = [
    Case("sparse", "batch 1, density 0.1", right),
    Case("sparse", "batch 16, density 0.1", right),
    Case("sparse", "batch 4096", right, quick=False),
    Case("sparse", "on a GPU", right, device_type="cuda"),
    Case("masked", f"sparse enough {ODD}", right),
    Case("whole", "large", right, quick=False),
]


@pytest.fixture(autouse=True)
def _fixed_table_and_times(monkeypatch):
    def ours_takes_a_third(contenders, device, budget):
        return {name: [0.001 if name == "ours" else 0.003] * 5 for name in contenders}

    monkeypatch.setattr(cases, "CASES", TABLE)
    monkeypatch.setattr(case_module, "time_contenders", ours_takes_a_third)


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        ([], [0, 1, 4]),
        (["--all"], [0, 1, 2, 4, 5]),
        (["sparse"], [0, 1]),
        (["sparse", "--all"], [0, 1, 2]),
        (["Batch 1"], [0]),
        (["masked", "0.1 sparse", "16"], [0, 1, 4]),
        (["whole"], [5]),
    ],
)
def test_cases_are_picked_by_family_or_whole_words(sparsecl, arguments, rows):
    listed = sparsecl("bench", "--list", *arguments).out.splitlines()
    assert listed == [f"{TABLE[row].family}: {TABLE[row].label}" for row in rows]


def test_the_table_has_ratios_bytes_and_labels_as_typed(sparsecl):
    status, out, _ = sparsecl("bench")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0
    assert "batch 1, density 0.1 1.00 ms dense 3.00x 3.00-3.00" in lines
    assert "batch 16, density 0.1 1.00 ms dense 3.00x 3.00-3.00" in lines
    assert f"sparse enough {ODD} 160 B dense 1.00 kB 16.0%" in lines


def test_the_fastest_baseline_comes_first(monkeypatch):
    monkeypatch.setattr(case_module, "time_contenders", lambda *_: {"ours": [1, 1], "a": [9, 9], "b": [2, 2]})
    race = Race(int, {"a": int, "b": int})
    assert list(case_module.time_race(TABLE[0], race, torch.device("cpu"), 0).speedups) == ["b", "a"]


def test_a_narrow_terminal_wraps_labels_and_keeps_every_figure(sparsecl, monkeypatch):
    monkeypatch.setattr(cases, "CASES", [Case("sparse", "x" * 150, right)])
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "dumb")  # 80 columns, and no colours
    out = sparsecl("bench").out
    assert max(map(len, out.splitlines())) <= 80
    assert "3.00-3.00" in out
    assert "…" not in out


def test_json_and_plot(sparsecl, tmp_path):
    assert sparsecl("bench", "--json", tmp_path / "new/a.json", "--plot", tmp_path / "a.svg").status == 0
    written = json.loads((tmp_path / "new/a.json").read_text())
    assert written["environment"]["torch"] == torch.__version__
    assert written["environment"]["threads"] == torch.get_num_threads()
    assert written["results"][0] == {
        "family": "sparse",
        "label": "batch 1, density 0.1",
        "seconds": {"ours": 0.001, "dense": 0.003},
        "speedups": {"dense": {"median": 3, "low": 3, "high": 3}},
        "bytes": {"ours": 160, "dense": 1000},
    }
    assert ODD in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(("build", "reason"), [(wrong, "WRONG ANSWER"), (broken, "out of memory")])
def test_a_bad_case_is_shown_fails_the_command_and_loses_no_other(
    sparsecl, monkeypatch, tmp_path, build, reason
):
    monkeypatch.setattr(cases, "CASES", [Case("sparse", "bad", build), TABLE[0]])
    status, out, _ = sparsecl("bench", "--json", tmp_path / "a.json")
    written = json.loads((tmp_path / "a.json").read_text())
    assert status == 1
    assert reason in out
    assert [failure["label"] for failure in written["failures"]] == ["bad"]
    assert [result["label"] for result in written["results"]] == [TABLE[0].label]


def test_real_patterns_are_checked_and_get_a_geometric_mean(sparsecl, monkeypatch, tmp_path):
    times = iter([2.0, 8.0])

    def baselines_take_longer_each_time(contenders, device, budget):
        return dict.fromkeys(contenders, [next(times)] * 2) | {"ours": [1.0] * 2}

    monkeypatch.setattr(case_module, "time_contenders", baselines_take_longer_each_time)
    for name in "ab":
        (tmp_path / f"{name}.smtx").write_text("3, 5, 4\n0 3 3 4\n0 2 4 1\n")
    status, out, _ = sparsecl("bench", "--smtx", tmp_path, "--json", tmp_path / "a.json")
    assert status == 0
    assert "geometric mean" in out
    assert "Cases checked and timed: 2 of 2." in out
    assert math.isclose(json.loads((tmp_path / "a.json").read_text())["pattern_means"]["CSR"], 4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["[red]nothing"], "'[red]nothing': name a family (sparse, masked, whole)"),
        (["--device", "gpu"], "--device must be one of"),
        (["--smtx", "no [such] file"], "no [such] file"),
        (["--smtx", "."], "holds no .smtx"),
        (["--plot", "a.docx"], "--plot must end in"),
        (["--json", "."], "is a folder"),
    ],
)
def test_a_mistake_is_one_line_before_any_work(sparsecl, monkeypatch, tmp_path, arguments, cause):
    monkeypatch.chdir(tmp_path)
    status, out, err = sparsecl("bench", *arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err
