"""The cases of `sparsecl bench`, under pytest-benchmark: our call, and each baseline that has a target."""

import pytest
import torch


def test_case(benchmark, case, race, contender):
    if contender != "ours" and contender not in race.baselines:
        pytest.skip(f"this machine has no {contender}")
    run = race.ours if contender == "ours" else race.baselines[contender]

    def run_to_the_end():
        run()
        torch.cuda.synchronize()

    benchmark.group = f"{case.family}: {case.label}"
    benchmark.extra_info.update(bytes=race.nbytes.get(contender))
    run()
    benchmark(run_to_the_end if case.device_type == "cuda" else run)
