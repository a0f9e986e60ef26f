"""`--model`, augmentation, and using a finished run's model."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import sparsecl_kernels as sk
from sparsecl_kernels.experiments.data.augmentation import Augmentation
from sparsecl_kernels.experiments.learners.bases import pruner
from sparsecl_kernels.experiments.networks import build, resize_, with_head_last
from sparsecl_kernels.experiments.run.runner import Request, Run

from .files import arrays, write_npz

STEPS = {"steps": "40", "batch": "16"}
EPOCHS = {"epochs": "3", "batch": "16", "lr": "0.02"}
QUICK = {"channels_last": "true", "bfloat16": "true"}
RESNET = {"model": "resnet8-w4"}


class Named(nn.Module):
    """With a head in the middle of its attributes, and named outputs."""

    def __init__(self, num_classes, image_shape):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(image_shape[0], 6, 8), nn.BatchNorm2d(6), nn.ReLU())
        self.fc, self.flatten = nn.Linear(6, num_classes), nn.Flatten()

    def forward(self, x):
        return {"logits": self.fc(self.flatten(self.body(x)))}


def squashed(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, num_classes), nn.Tanh())


def too_few(num_classes):
    return squashed(num_classes - 1)


def for_colour(num_classes):
    return nn.Conv2d(3, num_classes, 8)


OWN = {"model": f"{__name__}:Named"}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(pruner, "_TIMED_SECONDS", 0)
    toy = write_npz(tmp_path / "toy.npz", *arrays())

    def start(method, scenario, settings, data=toy, resume=False, **options):
        return Run(
            Request(method, scenario, data=data, settings=settings, **options), tmp_path / "out", resume
        )

    return start


@pytest.mark.parametrize(("name", "count"), [("resnet18", 11_173_962), ("resnet20", 272_474)])
def test_the_resnets_have_their_known_sizes(name, count):
    with torch.device("meta"):
        assert sum(each.numel() for each in build(name, (3, 32, 32), 10).parameters()) == count


@pytest.mark.parametrize(
    ("method", "scenario", "settings"),
    [
        (
            "supsup",
            "split",
            STEPS | RESNET | QUICK | {"protocol": "GG", "outputs": "2", "density": "0.5", "lr": "0.01"},
        ),
        ("supsup", "permuted", STEPS | {"hidden": "48", "outputs": "24", "lr": "0.01"}),
        ("piggyback", "split", STEPS | OWN | {"lr": "0.02"}),
        ("edge-popup", "whole", STEPS | {"hidden": "48"}),
        ("mas", "split", EPOCHS | OWN),
        ("ucb", "split", EPOCHS | OWN | {"fewest_steps": "1", "first_lr": "0.02"}),
        ("selfless", "split", EPOCHS | RESNET | QUICK | {"epochs": "5"}),
        ("joint", "incremental", EPOCHS | OWN | {"epochs": "6"}),
        ("rigl", "whole", STEPS | RESNET | {"density": "0.25", "every": "8", "crop": "1"}),
        (
            "k-winners",
            "whole",
            STEPS | OWN | {"activation": "k-wta", "percent_on": "0.5", "augment": "false"},
        ),
        ("l0", "whole", STEPS | {"hidden": "24", "lr": "0.02", "gate_lr": "0.3", "augment": "false"}),
    ],
)
def test_a_runs_folder_classifies_as_the_run_did(run, tmp_path, method, scenario, settings):
    result = run(method, scenario, settings, tasks=1 if scenario == "whole" else 2).finish()
    (tmp_path / "toy.npz").unlink()
    trained = sk.load_run(tmp_path / "out", Named if OWN.items() <= settings.items() else None)
    *_, x, y = arrays()
    for task, expected in enumerate(result["accuracy_matrix"][-1]):
        rows = y // 2 == task if scenario in ("split", "incremental") else y >= 0
        assert np.mean(np.array(trained.classify(x[rows], task)) == y[rows].astype(str)) == expected > 0.7


def test_files_are_read_as_the_folder_was(run, tmp_path):
    x, y, *_ = arrays(train=80)
    files = [
        tmp_path / "images" / ["ant", "bee", "cat", "dog"][label] / f"{n}.png" for n, label in enumerate(y)
    ]
    for image, file in zip(x, files, strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)
    run("finetune", "whole", EPOCHS | {"hidden": "24"}, tmp_path / "images").finish()
    Image.fromarray(x[2]).resize((24, 24), Image.Resampling.NEAREST).convert("RGB").save(
        tmp_path / "large.png"
    )
    trained = sk.load_run(tmp_path / "out")
    assert trained.classify([*files[:2], tmp_path / "large.png"]) == ["ant", "bee", "cat"]
    assert trained.inputs(files).equal(trained.inputs(torch.from_numpy(x)))
    with pytest.raises(ValueError, match=r"shape \(1, 8, 8\)"):
        trained.classify(x[:, :7])


def test_a_tables_columns_are_standardised_again(run, tmp_path):
    x, y, tested, labels = arrays()
    x, tested = (each.reshape(-1, 64) * np.logspace(0, 6, 64) for each in (x, tested))
    current = run("finetune", "whole", EPOCHS, write_npz(tmp_path / "table.npz", x, y, tested, labels))
    current.finish()
    expected, _ = next(current.scenario.task(0).test.in_order(len(tested)))
    torch.testing.assert_close(sk.load_run(tmp_path / "out").inputs(tested), expected)


def test_loading_imports_no_code_and_names_what_it_lacks(run, tmp_path):
    current, out = run("finetune", "split", EPOCHS | OWN), tmp_path / "out"
    with pytest.raises(ValueError, match="--resume"):
        sk.load_run(out, Named)
    current.finish()
    with pytest.raises(ValueError, match=r"model must be the function .*:Named"):
        sk.load_run(out)
    with pytest.raises(ValueError, match="task must be given, from 0 to 1"):
        sk.load_run(out, Named).classify(arrays()[2])


def test_a_folder_from_before_these_settings_resumes_only_without_them(run, tmp_path):
    result, out = run("finetune", "split", EPOCHS).finish(), tmp_path / "out"
    recorded = json.loads((out / "run.json").read_text())
    old = {name: value for name, value in recorded.items() if name not in ("model", "crop", "flip")}
    (out / "run.json").write_text(json.dumps(old))
    (out / "inputs.json").unlink()
    with pytest.raises(ValueError, match="crop was 0 and is now 1"):
        run("finetune", "split", {"crop": "1"}, resume=True)
    assert run("finetune", "split", {}, resume=True).finish()["settings"] == result["settings"]
    assert sk.load_run(out).classes == list("0123")


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("dendrites", RESNET, "dendrites has a network of its own"),
        ("mas", RESNET | {"hidden": "8"}, "--set hidden shapes the network"),
        ("mas", {"model": "resnet9"}, "depth must be"),
        ("mas", {"model": "vgg"}, "module:function"),
        ("mas", {"model": "absent:net"}, "cannot import --model absent:net"),
        ("mas", {"model": "torch.nn:Linear"}, "must take num_classes"),
        ("mas", {"model": f"{__name__}:too_few"}, "must give 2 scores"),
        ("mas", {"model": f"{__name__}:for_colour"}, r"cannot take a batch of shape \(2, 1, 8, 8\)"),
        ("mas", {"model": f"{__name__}:squashed"}, "heads=one"),
        ("k-winners", RESNET, "activation=k-wta"),
    ],
)
def test_a_model_that_cannot_serve_is_refused(run, tmp_path, method, settings, message):
    with pytest.raises(ValueError, match=message):
        run(method, "split", settings)
    assert not (tmp_path / "out").exists()


def test_the_head_comes_off_a_hugging_face_model():
    transformers = pytest.importorskip("transformers")

    def network(num_classes):
        sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "num_labels": num_classes}
        return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))

    model, x = build(network, (3, 16, 16), 5).eval(), torch.randn(3, 3, 16, 16)
    expected, (body, head) = model(x), with_head_last(model, (3, 16, 16))
    assert body(x).shape == (3, 8)
    assert head(body(x)).equal(expected)


def test_a_narrowed_model_is_rebuilt_from_its_shapes():
    narrow, x = build("resnet8-w3", (1, 8, 8), 4).eval(), torch.randn(2, 1, 8, 8)
    shapes = {name: each.shape for name, each in narrow.state_dict().items()}
    rebuilt = resize_(build("resnet8-w5", (1, 8, 8), 4), shapes).eval()
    rebuilt.load_state_dict(narrow.state_dict())
    assert repr(rebuilt) == repr(narrow)
    assert rebuilt(x).equal(narrow(x))


@pytest.mark.parametrize(("flip", "columns"), [(False, {0, 1, 2}), (True, {0, 1, 2, 4, 5, 6})])
def test_augmentation_moves_and_mirrors_each_image_by_itself(flip, columns):
    images = torch.zeros(400, 2, 5, 7)
    images[:, 1, 2, 1] = 1
    places = Augmentation(1, flip)(images).nonzero()
    assert places[:, :2].tolist() == [[image, 1] for image in range(400)]
    assert set(map(tuple, places[:, 2:].tolist())) == {(row, each) for row in (1, 2, 3) for each in columns}


def test_only_pictures_are_augmented(run):
    with pytest.raises(ValueError, match="crop and flip need pictures"):
        run("mas", "permuted", {"flip": "true"})
