import pytest
import torch

from sparsecl_kernels.benchmarks import case
from sparsecl_kernels.benchmarks.densities import break_even


@pytest.mark.parametrize("options", [[], ["--train"], ["--dtype", "bfloat16", "--train"]])
def test_the_break_even_density_is_found_and_drawn(sparsecl, monkeypatch, tmp_path, options):
    def time_follows_density(contenders, device, budget):
        density = contenders["ours"].args[0].density
        return {name: [1e-3] * 2 for name in contenders} | {"ours": [density / 0.35 * 1e-3] * 2}

    monkeypatch.setattr(case, "time_contenders", time_follows_density)
    status, out, _ = sparsecl(
        "profile", "--in", 40, "--out", 9, "--batch", 7, "--plot", tmp_path / "a.svg", *options
    )
    assert status == 0
    assert "0.100 286 us 1.00 ms 3.50x 3.50-3.50 3.50x 24,500" in " ".join(out.split())
    assert "The break-even density is 0.35: below it, sparse is faster." in out
    assert "break-even at 0.35" in (tmp_path / "a.svg").read_text()


def test_the_map_shows_the_gain_over_the_fastest_dense_layer(sparsecl, monkeypatch, tmp_path):
    seconds = {"ours": [1.0] * 2, "dense": [7.0] * 2, "oneDNN": [0.75] * 2}
    monkeypatch.setattr(
        case, "time_contenders", lambda contenders, *_: {name: seconds[name] for name in contenders}
    )
    status, out, _ = sparsecl("profile", "--in", 2, "--out", 9, "--map", tmp_path / "a.svg")
    drawn = (tmp_path / "a.svg").read_text()
    packed = 10 * torch.backends.mkldnn.is_available()
    assert (status, drawn.count("0.75x"), drawn.count("7.00x")) == (0, packed, 12 - packed)
    assert not packed or "750 ms 0.75x 0.75-0.75 7.00x" in " ".join(out.split())


def test_the_smallest_layer_is_really_timed(sparsecl):
    status, out, _ = sparsecl("profile", "--in", 1, "--out", 1, "--seconds", 0)
    assert status == 0
    assert "sparse is smaller at no density" in out


def test_break_even_at_the_extremes_and_on_a_noisy_plateau():
    assert break_even({0.1: 3, 1: 1.1}) == 1
    assert break_even({0.1: 0.9, 1: 0.5}) is None
    assert break_even({0.1: 2, 0.4: 0.5, 1: 1.01}) == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--in", 0], "--in"),
        (["--in", 10**12], "needs about"),
        (["--in", 4, "--dtype", "int8"], "--dtype must"),
    ],
)
def test_mistakes_are_named(sparsecl, options, cause):
    status, _, err = sparsecl("profile", "--out", 4, *options)
    assert status != 0
    assert cause in err
