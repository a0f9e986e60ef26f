import random

import pytest
import torch
from PIL import Image

import sparsecl_kernels as sk
from sparsecl_kernels import compress
from sparsecl_kernels.runtime import timer

from ..models.support import hugging_face, swapped

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:sparsify_")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]


@pytest.fixture(autouse=True)
def _time_briefly(monkeypatch):
    monkeypatch.setattr(timer, "_MOST_ROUNDS", 1)


def saved(name, folder):
    """A tiny model's folder, and data for it."""
    model = hugging_face(name)[0]()
    model.config.decoder_start_token_id = 0
    model.save_pretrained(folder / "dense")
    draw = random.Random(0)
    if name == "resnet":
        transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder / "dense")
        (data := folder / "images" / "cats").mkdir(parents=True)
        (data / "._0.png").write_text("a Mac's hidden file")
        for at, mode in enumerate(["RGB", "L", "RGBA"] * 3):
            Image.frombytes("RGB", (20, 9), draw.randbytes(540)).convert(mode).save(data / f"{at}.png")
        return folder / "dense", data.parent
    names = {"model_input_names": ["input_ids", "attention_mask"], "model_max_length": 16}
    tokenizer = transformers.BertTokenizer({word: at for at, word in enumerate(WORDS)}, **names)
    tokenizer.save_pretrained(folder / "dense")
    lines = (" ".join(draw.choices(WORDS[5:], k=draw.choice([5, 6, 30]))) for _ in range(60))
    (folder / "texts.txt").write_text("\n".join(lines))
    return folder / "dense", folder / "texts.txt"


def reloaded(dense, out):
    return getattr(
        transformers, transformers.AutoConfig.from_pretrained(dense).architectures[0]
    ).from_pretrained(out)


@pytest.mark.parametrize("name", ["gpt2", pytest.param("t5", marks=pytest.mark.slow), "resnet"])
def test_the_folder_holds_a_sparse_model_and_its_processor(sparsecl, tmp_path, name):
    (dense, data), out = saved(name, tmp_path), tmp_path / "out"
    options = "--density", 0.25, "--steps", 2, "--structure", "2:4", "--no-int8"
    outcome = sparsecl("compress", dense, "--data", data, "--out", out, *options)
    assert outcome.status == 0, outcome.err
    assert all(word in outcome.out for word in ("top-1 agreement", "Speed:", "Size:"))
    assert {file.name for file in out.iterdir()} == {file.name for file in dense.iterdir()}
    model = reloaded(dense, out)
    layers = [model.get_submodule(name) for name in swapped(model)]
    kept = sum(len(layer.values) for layer in layers) / sum(layer.weight.numel() for layer in layers)
    assert kept == pytest.approx(0.25, abs=0.01)


def test_a_killed_run_resumes_without_pruning_again(sparsecl, tmp_path, monkeypatch):
    dense, data = saved("distilbert", tmp_path)
    command = "compress", dense, "--data", data, "--steps", 3, "--no-int8", "--out"
    assert sparsecl(*command, tmp_path / "whole").status == 0

    def killed(*args, **kwargs):
        raise OSError("killed")

    with monkeypatch.context() as patch:
        patch.setattr(transformers.PreTrainedModel, "save_pretrained", killed)
        assert "killed" in sparsecl(*command, tmp_path / "out").err
    monkeypatch.setattr(compress, "sparsify_", killed)
    assert "another --density" in sparsecl(*command, tmp_path / "out", "--density", 0.3).err
    assert "Resuming" in sparsecl(*command, tmp_path / "out").out
    torch.testing.assert_close(*(reloaded(dense, tmp_path / each).state_dict() for each in ("out", "whole")))


@pytest.mark.slow
def test_the_default_is_int8(sparsecl, tmp_path):
    dense, data = saved("distilbert", tmp_path)
    outcome = sparsecl(
        "compress", dense, "--data", data, "--out", tmp_path / "out", "--density", 0.6, "--minutes", 0
    )
    assert outcome.status == 0, outcome.err
    model = reloaded(dense, tmp_path / "out")
    assert any(each.dtype is torch.int8 for each in model.state_dict().values())
    assert sk.compare(model, reloaded(dense, dense), [hugging_face("distilbert")[1]]).relative_error < 0.2


def test_mistakes_are_named_and_write_nothing(sparsecl, tmp_path):
    (dense, data), out = saved("distilbert", tmp_path), tmp_path / "out"
    for arguments, message in [
        ((dense, "--data", data, "--out", dense), "holds files"),
        ((dense, "--data", tmp_path, "--out", out), "a file of texts"),
        ((dense, "--data", data, "--out", out, "--column", "a"), "--column"),
        ((dense, "--data", data, "--out", out, "--structure", "4"), "--structure"),
        ((dense, "--data", data, "--out", out, "--density", 0), "--density"),
        ((tmp_path, "--data", data, "--out", out), "config.json"),
    ]:
        outcome = sparsecl("compress", *arguments)
        assert outcome.status == 1
        assert message in outcome.err
    assert not out.exists()


@pytest.mark.parametrize("name", ["distilbert", "resnet"])
def test_profile_takes_a_model(sparsecl, tmp_path, name):
    dense, _ = saved(name, tmp_path)
    assert " sparse " in sparsecl("profile", dense, "--batch", 1, "--length", 8, "--density", 0.1).out
    assert "for a layer" in sparsecl("profile", dense, "--in", 3).err
    assert "MODEL" in sparsecl("profile", "--in", 3).err
