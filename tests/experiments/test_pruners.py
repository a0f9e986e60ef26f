import pytest

import sparsecl_kernels as sk
from sparsecl_kernels.benchmarks.suite import against_dense
from sparsecl_kernels.experiments.learners.bases import pruner
from sparsecl_kernels.experiments.run.runner import Request, Run

from .files import arrays, write_npz

SMALL = {"hidden": "24", "steps": "64", "batch": "32", "augment": "false"}
RUNS = [
    ("l0", {"lr": "0.02", "gate_lr": "0.3", "penalty": "0.1,0.01"}),
    ("l0", {"lr": "0.02", "gate_lr": "0.3", "penalty": "0.2", "gates": "weight"}),
    ("k-winners", {"channels": "12", "percent_on": "0.25"}),
    ("dpf", {"density": "0.2"}),
    ("snip", {"density": "0.2"}),
    ("rigl", {"density": "0.2", "every": "8"}),
    ("set", {"density": "0.2", "every": "8"}),
    ("early-bird", {"channels": "8", "every": "4"}),
    ("rewind", {"density": "0.2", "rounds": "2", "technique": "weights"}),
]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(pruner, "_TIMED_SECONDS", 0)
    data = write_npz(tmp_path / "toy.npz", *arrays())

    def start(method, settings, resume=False, **options):
        request = Request(method, "split", data=data, settings=SMALL | settings, **options)
        return Run(request, tmp_path / "out", resume)

    return start


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(("method", "settings"), RUNS)
def test_each_method_learns_and_prunes(run, method, settings, plain):
    current = run(method, settings, plain=plain)
    result = current.finish()
    left = result["against_dense"]["weights_left"]
    assert result["accuracy"] > 0.9
    assert left == pytest.approx(0.2, abs=0.001) if "density" in settings else left < 0.6
    assert f"{left:.1%} of the weights" in current.learner.remarks(result)[0]
    assert against_dense({method: {"kernels": result}})[0].row_count == 1

    resumed = run(method, settings, resume=True, plain=plain)
    assert resumed.finish().keys() == result.keys()
    models = (each.learner.finished_model().state_dict() for each in (current, resumed))
    assert all(ours.equal(theirs) for ours, theirs in zip(*map(dict.values, models), strict=True))


@pytest.mark.parametrize(
    ("method", "settings", "plain"),
    [
        ("dpf", {"density": "0.3", "channels_last": "true"}, False),
        ("dpf", {"density": "0.3"}, True),
        ("snip", {"density": "0.3", "repair": "false"}, False),
        ("rewind", {"density": "0.3", "rounds": "1", "technique": "weights"}, False),
        ("rewind", {"density": "0.3", "rounds": "1", "technique": "weights"}, True),
        ("early-bird", {"every": "4", "bfloat16": "true"}, False),
        ("l0", {"density": "0.5", "optimizer": "sgd", "weight_decay": "1e-4"}, False),
    ],
)
@pytest.mark.filterwarnings("ignore:pruning would leave")
def test_each_method_prunes_a_resnet_whose_folder_loads(tmp_path, monkeypatch, method, settings, plain):
    monkeypatch.setattr(pruner, "_TIMED_SECONDS", 0)
    data = write_npz(tmp_path / "toy.npz", *(toy := arrays()))
    settings |= {"model": "resnet8-w6", "steps": "40", "batch": "16", "lr": "0.1", "augment": "false"}
    result = Run(
        Request(method, "whole", data=data, settings=settings, plain=plain), tmp_path / "out"
    ).finish()
    assert result["accuracy"] > 0.7
    assert result["against_dense"]["weights_left"] < 0.5
    if not plain:
        predicted = sk.load_run(tmp_path / "out").classify(toy[2])
        assert (toy[3].astype(str) == predicted).mean() == result["accuracy"]


def test_clnp_shares_a_resnet_among_the_tasks(tmp_path):
    data, settings = write_npz(tmp_path / "toy.npz", *arrays()), {"model": "resnet8-w8", "batch": "16"}
    result = Run(Request("clnp", "split", 2, data, settings=settings), tmp_path / "out").finish()
    assert result["accuracy"] > 0.7
    assert (result["forgetting"], len(result["capacity_left"])) == (0, 6)


def test_the_saved_model_is_sparse_and_loads_into_the_dense_one(run, tmp_path):
    current = run("snip", {"density": "0.2"})
    assert current.finish()["against_dense"]["compression"] > 1.5
    loaded = sk.load(current.learner.dense_network([24]), tmp_path / "out" / "model.safetensors")
    assert loaded[1].values.equal(current.learner.finished_model()[1].values)


@pytest.mark.parametrize("method", ["dpf", "rewind"])
def test_spared_ends_stay_whole_and_count_towards_the_density(run, method):
    current = run(method, {"hidden": "4,64,8", "density": "0.4", "densest": "0.5", "spare_ends": "true"})
    assert current.finish()["against_dense"]["weights_left"] == pytest.approx(0.4, abs=0.001)
    layers = pruner.named_layers(current.learner.finished_model())
    first, *between, last = (pruner.effective_weight(each).ne(0).float().mean() for each in layers)
    assert first == last == 1
    assert max(between) <= 0.5


def test_the_dense_setting_prunes_nothing(run):
    assert run("k-winners", {"dense": "true"}).finish()["against_dense"]["weights_left"] == 1


@pytest.mark.parametrize(
    ("method", "settings", "tasks", "message"),
    [
        ("dpf", {}, 2, "--tasks must be 1 for dpf"),
        ("rewind", {"density": "5"}, 1, "density must be above 0 and at most 1"),
        ("dpf", {"spare_ends": "true"}, 1, "spare_ends keeps 100.0% of the weights"),
        ("rewind", {"densest": "0.01"}, 1, "densest must be between"),
        ("l0", {"penalty": "1,2,3"}, 1, "penalty must be one number or 2"),
        ("k-winners", {"channels": "4,4"}, 1, "too small for 2 convolutions"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(run, tmp_path, method, settings, tasks, message):
    with pytest.raises(ValueError, match=message):
        run(method, settings, tasks=tasks)
    assert not (tmp_path / "out").exists()
