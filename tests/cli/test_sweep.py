import json
import runpy
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

from sparsecl_kernels.benchmarks import case
from sparsecl_kernels.benchmarks.case import assert_matches
from sparsecl_kernels.benchmarks.cases import CASES
from sparsecl_kernels.benchmarks.sweep.comparison import Call, Comparison
from sparsecl_kernels.benchmarks.sweep.draw import Drawn
from sparsecl_kernels.benchmarks.sweep.ops import OPS
from sparsecl_kernels.benchmarks.sweep.processes import Avx2Process
from sparsecl_kernels.benchmarks.sweep.trial import choose_trials
from sparsecl_kernels.runtime.extension import instruction_set

CPU = torch.device("cpu")
TARGETS = runpy.run_path(str(Path(__file__).parents[2] / "bench/targets.py"))


def trials(*queries, count=100, seed=5, without=("compiled avx2",), scale=0.2):
    return choose_trials(seed, CPU, queries, without, count, scale)


def labels(*queries, **options):
    return [trial.draw()[2] for trial in trials(*queries, **options)]


def takes(monkeypatch, ours, others):
    def fixed(contenders, device, budget):
        for run in contenders.values():
            run()
        return {name: [ours if name == "ours" else others] * 2 for name in contenders}

    monkeypatch.setattr(case, "time_contenders", fixed)


def test_a_case_depends_on_its_seed_and_number_alone():
    everything = labels(count=200)
    assert {label.split()[0] for label in everything} == set(OPS)
    assert labels("masked", count=5) == [label for label in everything if label.startswith("masked")][:5]
    assert labels(everything[77].split(":")[0]) == [everything[77]]
    assert not set(labels(seed=6)) & set(everything)


def test_every_way_of_calling_is_drawn_and_can_be_left_out():
    words = (
        "function",
        "layer",
        "compiled",
        "backward",
        "bfloat16",
        " float16",
        "one-thread",
        "skewed",
        "sorted",
    )
    assert all(word in "\n".join(labels(count=300, without=())) for word in words)
    assert not any("backward" in label or "layer" in label for label in labels(without=["backward", "layer"]))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("passes", ["forward", "backward"])
def test_each_op_is_checked_and_its_baselines_run(monkeypatch, op, passes):
    takes(monkeypatch, 1e-5, 1e-5)
    query = op if op in ("topk_mask", "topk_gradient", "sparse_tenth") else f"{op} {passes}"
    for trial in trials(query, count=2):
        assert not trial.run(0).failure


@pytest.mark.parametrize(
    "op",
    ["sparse_linear", "masked_linear", "conv2d", "winners_linear", "frozen_mask", "superpose", "dendrites"],
)
def test_baselines_do_our_job(op):
    for trial in trials(f"{op} float32 forward", count=3):
        comparison = trial.draw()[1].build()
        ours, *baselines = (
            call.forward(*call.inputs) for call in (comparison.ours, *comparison.baselines.values())
        )
        for theirs in baselines:
            assert_matches(ours, theirs)


@pytest.mark.parametrize(
    ("ours", "others", "query", "margins"),
    [
        (25e-6, 5e-6, "masked forward", [0.8]),
        (25e-6, 25e-6, "masked backward", [3]),
        (400e-6, 160e-6, "masked", [0.4 / 0.9, 0.4 / 3]),
        (100e-6, 400e-6, "sparse_tenth", [4 / 0.9, 2, 4 / 3, 4 / 3.5]),
    ],
)
def test_a_record_is_judged_by_the_targets(monkeypatch, ours, others, query, margins):
    takes(monkeypatch, ours, others)
    results = [asdict(trials(query, count=1)[0].run(0))]
    for name, share in ("avx512", 1), ("avx2", 0.75 if others > 1e-4 else 1):
        record = {"seed": 5, "device": "cpu", "environment": {"instruction_set": name}}
        judged = TARGETS["judge"](record | {"results": results}).values()
        assert [margin * share for (margin,) in judged] == pytest.approx(margins)


def test_every_target_belongs_to_a_case():
    named = {(each.device_type, f"{each.family}: {each.label}") for each in CASES}
    assert {(device, name) for device, names in TARGETS["FIXED"].items() for name in names} <= named


class WrongGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad)


def test_failures_are_reported_and_the_rest_come_worst_first(sparsecl, monkeypatch, tmp_path):
    def doubling(forward):
        def draw_case(draw):
            draw.way, draw.backward, draw.avx2 = "function", True, False
            x = draw.normal(50)
            comparison = Comparison(Call.of(forward, x), {"twice": Call.of(lambda x: x * 2, x)})
            return Drawn("50", lambda: replace(comparison, answer=lambda: x * 2))

        return "toy", draw_case

    toys = {
        "right": lambda x: x + x,
        "wrong": lambda x: x,
        "gradient": WrongGradient.apply,
        "broken": lambda x: x[99],
    }
    for name, forward in toys.items():
        monkeypatch.setitem(OPS, name, doubling(forward))
    times = iter([[1e-5], [4e-4]])
    monkeypatch.setattr(case, "time_contenders", lambda *_: {"ours": next(times) * 2, "twice": [2e-4] * 2})
    files = tmp_path / "a.json", tmp_path / "a.svg"
    status, out, _ = sparsecl(
        "bench", "--sweep", 1, "toy", "--count", 5, "--json", files[0], "--plot", files[1]
    )

    assert status == 1
    assert out.index("right #1") < out.index("0.50") < out.index("right #0") < out.index("3.16x")
    written = json.loads(files[0].read_text())
    assert [each["speedup"] for each in written["results"]] == pytest.approx([0.5, 20])
    reasons = [each["reason"].split(":")[0] for each in written["failures"]]
    assert reasons == ["WRONG ANSWER", "WRONG ANSWER", "did not run"]
    assert "toy: 3.16x" in files[1].read_text()


class AskingTrial:
    def run(self, budget):
        return instruction_set(), torch.backends.cpu.get_cpu_capability()


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512")
def test_the_other_process_holds_both_sides_to_avx2():
    process = Avx2Process()
    assert process.run(AskingTrial(), 0) == ("avx2", "AVX2")
    process.close()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--sweep", 1, "sparse", "--without", "sparse"], "no drawn case matches"),
        (["--sweep", 1, "--all"], "neither --matrices (--smtx) nor --all"),
        (["--count", 5], "need --sweep"),
    ],
)
def test_mistakes_are_named(sparsecl, arguments, cause):
    status, out, err = sparsecl("bench", *arguments)
    assert (status, out) == (1, "")
    assert cause in err
