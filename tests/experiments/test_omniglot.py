import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import sparsecl_kernels as sk
from sparsecl_kernels.experiments.data.omniglot import PARTS
from sparsecl_kernels.experiments.data.scenarios import Scenario
from sparsecl_kernels.experiments.learners import learner_class
from sparsecl_kernels.experiments.learners.bases import few_shot, meta_learner
from sparsecl_kernels.experiments.run import folder
from sparsecl_kernels.experiments.run.runner import Request, Run

CPU = torch.device("cpu")
SMALL = {
    "channels": "4,8",
    "steps": "6",
    "epochs": "3",
    "classes": "2",
    "shots": "1",
    "queries": "2",
    "remember": "4",
}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """Three alphabets of two characters in each part, with four one-bit drawings of each."""
    root, random = tmp_path_factory.mktemp("données") / "omniglot-py", np.random.default_rng(0)
    for part in PARTS:
        for number in range(6):
            character = root / part / f"{part[7:]} {number // 2}" / f"character{number % 2 + 1:02}"
            character.mkdir(parents=True)
            strokes = random.random((7, 7)) < 0.3
            for drawing in range(4):
                ink = (strokes & (random.random((7, 7)) < 0.9)).repeat(15, 0).repeat(15, 1)
                Image.fromarray(~ink).save(character / f"{number:04}_{drawing + 1:02}.png")
    return root


def scenario_in(data, tasks=None, seed=0, validate=False, name="omniglot"):
    return Scenario.named(name, data, tasks, seed, CPU, validate)


def tensors(scenario):
    parts = scenario.dataset.train, scenario.dataset.test, scenario.earlier
    return [each for part in parts for each in (part.images, part.labels)]


def zipped(unpacked, target):
    for part in PARTS:
        shutil.make_archive(str(target / part), "zip", unpacked, part)
    return target


def test_a_task_is_a_class_under_its_own_label_and_the_last_drawings_test_it(unpacked):
    scenario = scenario_in(unpacked, 4)
    assert (scenario.tasks, scenario.num_classes, len(scenario.earlier)) == (4, 4, 24)
    task = scenario.task(2)
    assert [next(view.in_order(9))[1].tolist() for view in (task.train, task.test)] == [[2, 2, 2], [2]]
    last = max((unpacked / PARTS[1] / scenario.dataset.classes[2]).iterdir())
    with Image.open(last) as image:
        ink = ~np.asarray(image)[7::15, 7::15]
    assert ((scenario.dataset.test.images[2, 0, 2::4, 2::4] > 127).numpy() == ink).all()
    assert scenario_in(unpacked, 4, seed=1).dataset.classes != scenario.dataset.classes
    assert scenario_in(unpacked, name="omniglot-84").image_shape == (1, 84, 84)


def test_validation_holds_out_alphabets_of_the_background_and_reads_no_other(unpacked, tmp_path):
    shutil.copytree(unpacked / PARTS[0], tmp_path / PARTS[0])
    (tmp_path / f"{PARTS[1]}.zip").write_bytes(b"never opened")
    scenario = scenario_in(tmp_path, validate=True)
    assert {name.split("/")[0] for name in scenario.dataset.classes} == {"background 0"}
    assert scenario.tasks == 8
    assert torch.equal(scenario.earlier.images, scenario_in(unpacked).earlier.images[8:])


def test_archives_and_untidy_folders_read_like_clean_ones(unpacked, tmp_path):
    untidy = shutil.copytree(unpacked, tmp_path / "untidy")
    drawing = min(untidy.rglob("*.png"))
    for stray in ".DS_Store", "Thumbs.db", f"._{drawing.name}", f"{drawing.stem} copy.png":
        (drawing.parent / stray).write_bytes(b"stray")
    shutil.copytree(drawing.parent, untidy / PARTS[0] / "__MACOSX" / "other" / "character01")
    drawing.rename(drawing.with_suffix(".PNG"))
    (untidy / PARTS[1]).rename(untidy / "inner")  # as Windows unpacks an archive
    (untidy / PARTS[1]).mkdir()
    (untidy / "inner").rename(untidy / PARTS[1] / PARTS[1])
    for data in unpacked.parent, untidy, zipped(untidy, tmp_path / "omniglot").parent:
        torch.testing.assert_close(tensors(scenario_in(data)), tensors(scenario_in(unpacked)), rtol=0, atol=0)


def test_missing_and_damaged_files_are_named(unpacked, tmp_path):
    with pytest.raises(ValueError, match="found no omniglot"):
        scenario_in(tmp_path)
    with pytest.raises(ValueError, match="--tasks must be between 2 and 6"):
        scenario_in(unpacked, 7)
    data = shutil.copytree(unpacked, tmp_path / "data")
    drawing = min(data.rglob("*.png"))
    drawing.write_bytes(drawing.read_bytes()[:60])
    with pytest.raises(ValueError, match=f"{drawing.name} in .* is not a readable image"):
        scenario_in(data)
    drawing.unlink()
    with pytest.raises(ValueError, match="3 drawings of background 0/character01 and 4 of"):
        scenario_in(data)
    shutil.rmtree(data / PARTS[0])
    with pytest.raises(ValueError, match=f"lacks {PARTS[0]}"):
        scenario_in(data)
    (data / f"{PARTS[0]}.zip").write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(ValueError, match=f"{PARTS[0]}.zip is damaged"):
        scenario_in(data)


def test_without_data_both_archives_are_downloaded_and_checked(unpacked, tmp_path, monkeypatch):
    origin = zipped(unpacked, tmp_path / "origin")

    def retrieve(url, known_hash, name, folder):
        assert url.endswith(name)
        assert known_hash.startswith("md5:")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(origin / name, folder)

    pooch = pytest.importorskip("pooch")
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / name)
    monkeypatch.setattr(pooch, "retrieve", retrieve)
    torch.testing.assert_close(tensors(scenario_in(None)), tensors(scenario_in(unpacked)))


def request_for(method, data, plain=False, **changes):
    settings = SMALL | ({"gate_channels": "2,2,2"} if method == "anml" else {}) | changes
    return Request(method, None, 4, data, settings=settings, plain=plain)


@pytest.mark.parametrize(("method", "route"), [("oml", "second-order"), ("anml", "iid")])
def test_a_kill_loses_no_stage_of_pretraining_and_no_class(method, route, unpacked, tmp_path, monkeypatch):
    monkeypatch.setattr(meta_learner, "_STEPS_A_STAGE", 2)
    request = request_for(method, unpacked, route=route)
    whole = Run(request, tmp_path / "whole").finish()
    assert whole["accuracy"] == pytest.approx(whole["accuracy_by_head"]["adam"]["unseen"])
    assert whole["train_seconds"] > whole["pretraining_seconds"] > 0
    assert 0 < whole["active"] < 1

    def kill():
        raise KeyboardInterrupt

    for finished in range(3):
        run = Run(request, tmp_path / "broken", resume=True)
        assert len(run.stage_seconds) == finished
        next(run.pretraining())
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            Run(request, tmp_path / "broken", resume=True).finish(kill)
    assert (
        Run(request, tmp_path / "broken", resume=True).finish()["accuracy_matrix"] == whole["accuracy_matrix"]
    )
    models = [folder.read(tmp_path / each / "model.safetensors").tensors for each in ("whole", "broken")]
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_the_search_raises_a_rate_that_is_too_low_and_a_resumed_run_keeps_it(unpacked, tmp_path):
    request = request_for("oml", unpacked, search="true", adam_lr="5e-3")
    whole = Run(request, tmp_path / "whole").finish()
    assert 5e-3 < whole["adam_lr"] <= 2e-2
    list(Run(request, tmp_path / "broken").pretraining())
    Run(request, tmp_path / "broken", resume=True).finish()
    Run(request_for("oml", unpacked, adam_lr=str(whole["adam_lr"])), tmp_path / "given").finish()
    first, *others = (folder.read(each).tensors for each in tmp_path.glob("*/model.safetensors"))
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)


@pytest.mark.parametrize("method", ["oml", "anml"])
def test_the_baseline_takes_the_same_meta_gradient(method, unpacked):
    scenario, sizes = scenario_in(unpacked), {"channels": (4, 8), "classes": 2, "shots": 2, "queries": 2}
    kinds = learner_class(method), learner_class(method, plain=True)
    ours, plain = (kind(scenario, kind.Settings(steps=1, reset=False, **sizes)) for kind in kinds)
    plain.method.load_state_dict(ours.method.state_dict() | {"head.weight": ours.method.head.weight.T})
    for learner in ours, plain:
        torch.manual_seed(0)
        learner.pretrain(0)
    grads = [[each.grad for each in learner.method.encoder.parameters()] for learner in (ours, plain)]
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("plain", [False, True])
def test_winners_and_the_other_heads_run_on_both_sides(plain, unpacked, tmp_path):
    request = request_for("oml", unpacked, plain, percent_on="0.1", head="sgd", strides="2,2")
    result = Run(request, tmp_path).finish()
    assert 0 < result["active"] <= 0.101
    assert result["accuracy"] == pytest.approx(result["accuracy_by_head"]["sgd"]["unseen"])
    assert result["accuracy_by_head"]["mean"]["seen"] > 0.9


def test_an_episode_has_its_shots_and_other_drawings_of_the_same_characters(unpacked):
    scenario = scenario_in(unpacked, 3, name="omniglot-5-way-1-shot")
    dataset, characters = scenario.dataset, []
    for number in range(3):
        task = scenario.task(number)
        for view, part in (task.train, dataset.train), (task.test, dataset.test):
            assert view.examples.labels.tolist() == [0, 1, 2, 3, 4]
            same = (view.examples.images[:, None] == part.images).flatten(2).all(2)
            assert same.any(1).all()
            characters.append(tuple(part.labels[same.byte().argmax(1)].tolist()))
    assert characters[::2] == characters[1::2]
    assert [len(set(each)) for each in (characters, characters[0])] == [3, 5]
    with pytest.raises(ValueError, match="needs 20 classes"):
        scenario_in(unpacked, name="omniglot-20-way-1-shot")


@pytest.mark.parametrize(("method", "sizes"), [("maml", {"queries": "1"}), ("reptile", {"shots": "2"})])
def test_a_few_shot_run_resumes_and_its_model_adapts(method, sizes, unpacked, tmp_path, monkeypatch):
    monkeypatch.setattr(few_shot, "_STEPS_A_STAGE", 2)
    request = Request(method, None, 3, unpacked, settings={"channels": "8,8", "steps": "5"} | sizes)
    run = Run(request, tmp_path / "whole")
    whole = run.finish()
    assert whole["accuracy_matrix"][-1] == whole["accuracy_when_learned"]
    assert whole["accuracy"] > 0.5
    next(Run(request, tmp_path / "broken").pretraining())
    Run(request, tmp_path / "broken", resume=True).finish()
    loaded = sk.load_run(tmp_path / "broken")
    torch.testing.assert_close(loaded.model.state_dict(), run.learner.method.state_dict(), rtol=0, atol=0)
    shots = loaded.inputs(run.scenario.dataset.train.images[:15:3])
    assert loaded.model.adapted(shots, torch.arange(5))(shots).argmax(1).tolist() == [0, 1, 2, 3, 4]


def test_a_scenario_without_a_background_is_refused(tmp_path):
    with pytest.raises(ValueError, match="--scenario must be omniglot or omniglot-84 for oml"):
        Run(Request("oml", "sequences"), tmp_path)
