from functools import partial

import pytest
import torch

from sparsecl_kernels.benchmarks.case import assert_matches
from sparsecl_kernels.benchmarks.cases import wide, winners
from sparsecl_kernels.benchmarks.peaks import measure_peak

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "build",
    [
        partial(winners._autoencoder, 800, 40, list(winners._AUTOENCODERS)[1:]),
        partial(winners._decoder, 9, 50, 20, 5, True),
        partial(wide._frozen, 1000, 30, 20, 3),
    ],
    ids=["autoencoder", "decoder", "frozen"],
)
def test_every_baseline_gives_our_answer(build):
    race = build(CPU)
    race.verify()
    for baseline in race.baselines.values():
        assert_matches(race.ours(), baseline())


def test_the_trainable_baseline_gives_our_gradients():
    wide._trainable(1000, 30, 20, 3, CPU).verify()


def fill(count):
    return partial(torch.ones, count)


def test_a_peak_is_that_of_the_work_alone():
    ballast = torch.ones(100_000_000)
    peak = measure_peak(partial(fill, 25_000_000))
    assert 0.8e8 < peak.run - peak.built < 1.3e8
    del ballast
