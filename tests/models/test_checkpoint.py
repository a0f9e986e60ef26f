import copy
import hashlib
import json
import os
import threading

import pytest
import safetensors.torch
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import sparsecl_kernels as sk
from sparsecl_kernels.io import file_format
from sparsecl_kernels.nn import MaskedLinear, SparseLinear

from .support import convnet, mlp, swapped

every_home = pytest.mark.parametrize("where", ["cpu", "meta"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "é [model].safetensors"


def built_on(where, build):
    with torch.device(where):
        return build()


def assert_same_state(got, want):
    assert_close(got.state_dict(), want.state_dict(), atol=0, rtol=0)


def assert_refused(model, path, cause):
    before, layers, parameters = copy.deepcopy(model), list(model.modules()), list(model.parameters())
    with pytest.raises(ValueError, match=cause):
        sk.load(model, path)
    assert list(model.modules()) == layers
    assert all(now is then for now, then in zip(model.parameters(), parameters, strict=True))
    assert_same_state(model, before)


@every_home
@pytest.mark.parametrize("to", ["sparse", "masked"])
@pytest.mark.parametrize(("build", "shape"), [(mlp, (3, 20)), (convnet, (2, 4, 9, 9))])
def test_a_fresh_model_becomes_the_saved_one(build, shape, to, where, path):
    model, x = sk.sparsify_(build(), 0.2, to=to), torch.randn(shape)
    model(x)
    sk.save(model, str(path))
    fresh = built_on(where, build)
    assert sk.load(fresh, path) is fresh
    path.write_bytes(bytes(path.stat().st_size))
    assert repr(fresh) == repr(model)
    assert_same_state(fresh, model)
    assert fresh(x).equal(model(x))
    assert all(parameter.requires_grad for parameter in fresh.parameters())


@pytest.mark.parametrize("saved", ["dense", "sparse", "masked"])
@pytest.mark.parametrize("present", ["sparse", "masked"])
def test_layers_take_the_saved_form_whatever_they_had(saved, present, path):
    model = mlp() if saved == "dense" else sk.sparsify_(mlp(), 0.2, to=saved)
    sk.save(model, path)
    assert_same_state(sk.load(sk.sparsify_(mlp(), 0.5, to=present), path), model)


@pytest.mark.parametrize("built_for_inference", [False, True])
def test_inference_mode_does_not_matter(built_for_inference, path):
    sk.save(model := sk.sparsify_(mlp(), 0.2), path)
    with torch.inference_mode(built_for_inference):
        fresh = mlp()
    with torch.inference_mode(not built_for_inference):
        sk.load(fresh, path)
    assert_same_state(fresh, model)
    assert fresh[0].values.is_inference() is built_for_inference


def test_blocks_and_straight_through_are_kept(path):
    layers = (
        SparseLinear(20, 30, density=0.3, block=(2, 4)),
        MaskedLinear(30, 10, False, straight_through=True),
    )
    sk.save(nn.Sequential(layers[0], nn.ReLU(), layers[1]), path)
    fresh = sk.load(mlp(), path)
    assert (fresh[0].pattern.block, fresh[2].straight_through) == ((2, 4), True)


def test_a_model_keeps_its_dtype_and_an_empty_one_takes_the_files(path):
    sk.save(sk.sparsify_(mlp(), 0.2).bfloat16(), path)
    assert sk.load(mlp(), path)[0].values.dtype is torch.float32
    assert sk.load(built_on("meta", mlp), path)[0].values.dtype is torch.bfloat16


@pytest.mark.cuda
def test_a_model_keeps_its_device(path):
    model, x = sk.sparsify_(mlp().cuda(), 0.2), torch.randn(3, 20, device="cuda")
    sk.save(model, path)
    assert_close(sk.load(mlp().cuda(), path)(x), model(x))
    assert_close(sk.load(mlp(), path)(x.cpu()), model(x).cpu())


class Awkward(nn.Module):
    """Ties, a layer used twice, a recurrent layer, an unsaved buffer, and things that cannot be copied."""

    def __init__(self, tied=True):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 8), nn.Linear(8, 9)
        if tied:
            self.head.weight = self.embedding.weight
        self.first = self.second = nn.Linear(8, 8)
        self.recurrent = nn.GRU(8, 8)
        self.register_buffer("offsets", torch.arange(8.0), persistent=False)
        self.locks = [threading.Lock()]

    def forward(self, x):
        return self.head(self.recurrent(self.second(self.first(self.embedding(x) + self.offsets)))[0])


@every_home
@pytest.mark.parametrize("tied", [True, False])
def test_an_awkward_model_comes_back_whole_and_trains(where, tied, path):
    model, x = sk.sparsify_(Awkward(), 0.3, filter_fn=lambda _, name: name != "head"), torch.arange(9)
    sk.save(model, path)
    assert not {"head.weight", "second.values"} & safetensors.torch.load_file(path).keys()
    fresh = sk.load(built_on(where, lambda: Awkward(tied)), path)
    assert fresh.head.weight is fresh.embedding.weight
    assert fresh.first is fresh.second
    assert fresh(x).equal(model(x))
    fresh(x).sum().backward()
    assert all(parameter.grad is not None for parameter in fresh.parameters())


def test_weights_that_differ_do_not_load_into_a_tie(path):
    sk.save(Awkward(tied=False), path)
    with pytest.raises(ValueError, match=r"head\.weight is tied to embedding\.weight"):
        sk.load(Awkward(), path)


def test_views_of_one_storage_are_saved(path):
    model, flat = nn.Linear(3, 3), torch.randn(9)
    model.weight, model.bias = nn.Parameter(flat.view(3, 3).T), nn.Parameter(flat[:3])
    sk.save(model, path)
    assert_same_state(sk.load(nn.Linear(3, 3), path), model)


def test_a_layer_left_under_torchs_pruning_loads_into_a_plain_or_a_pruned_one(path):
    model, x = mlp(), torch.randn(20)
    prune.l1_unstructured(model[0], "weight", 0.9)
    prune.l1_unstructured(model[2], "weight", 0.05)
    sk.save(sk.sparsify_(model), path)
    pruned = mlp()
    prune.identity(pruned[2], "weight")
    for fresh in mlp(), pruned:
        assert swapped(sk.load(fresh, path)) == ["0"]
        assert fresh(x).equal(model(x))


@every_home
def test_supsup_comes_back_with_its_tasks_and_their_statistics(where, path):
    def build():
        layers = sk.nn.SupermaskLinear(20, 30), nn.BatchNorm1d(30), sk.nn.SupermaskLinear(30, 12)
        return sk.methods.SupSup(nn.Sequential(*layers), 4)

    model, x = build(), torch.randn(9, 20)
    for task in range(3):
        model.begin_task()
        model(x + task)
        model.end_task()
    sk.save(model, path)
    fresh = sk.load(built_on(where, build), path)
    assert fresh.num_tasks == 3
    assert all(fresh(x, task).equal(model(x, task)) for task in (None, 0, 1, 2))

    damaged = file_format.read(path)
    del damaged.tensors["model.2.scores"]
    file_format.write(damaged, path)
    assert_refused(build(), path, "does not fit")


def test_a_compiled_model_saves_as_the_model_itself(path):
    model = sk.sparsify_(mlp(), 0.2)
    sk.save(torch.compile(model, backend="eager"), path)
    assert_same_state(sk.load(mlp(), path), model)


def test_a_file_written_by_the_documented_format_loads(path):
    tensors = {
        "0.col": torch.tensor([0, 2, 1], dtype=torch.int16),
        "0.crow": torch.tensor([0, 2, 3], dtype=torch.int32),
        "0.geometry": torch.tensor([2, 3, 1, 1]),
        "0.values": torch.tensor([1.0, 2.0, 3.0]),
    }
    contents = '{"layers": {"0": {"form": "sparse", "shape": [2, 3]}}, "ties": {}, "unsaved": []}'
    hashed = contents.encode()
    for key, tensor in tensors.items():
        hashed += f'["{key}", "{tensor.dtype}", [{len(tensor)}]]'.encode() + tensor.numpy().tobytes()
    metadata = {"format_version": "1", "contents": contents, "sha256": hashlib.sha256(hashed).hexdigest()}
    safetensors.torch.save_file(tensors, path, {f"sparsecl_{key}": value for key, value in metadata.items()})
    model = sk.load(nn.Sequential(nn.Linear(3, 2, bias=False)), path)
    assert model(torch.tensor([1.0, 10.0, 100.0])).tolist() == [201, 30]


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7), st.booleans())
def test_a_cut_or_a_flipped_bit_anywhere_is_refused(path, place, bit, cut):
    torch.manual_seed(0)
    sk.save(sk.sparsify_(mlp(), 0.2), path)
    data = bytearray(path.read_bytes())
    at = int(place * len(data))
    assume(at - data.index(b'"format":"pt"') not in range(13))  # that entry is for other readers
    data[at] ^= 1 << bit
    path.write_bytes(data[:at] if cut else data)
    assert_refused(mlp(), path, "damaged|version")


def test_a_header_of_absurd_size_is_refused(path):
    header = json.dumps({"a": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}).encode()
    for length in len(header), 2**60:
        path.write_bytes(length.to_bytes(8, "little") + header)
        assert_refused(mlp(), path, "damaged")


def test_newer_and_foreign_files_are_named(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(file_format, "FORMAT_VERSION", 3)
        sk.save(mlp(), path)
    assert_refused(mlp(), path, "format version 3.*newer")
    safetensors.torch.save_file(mlp().state_dict(), path)
    assert_refused(mlp(), path, "did not write it")
    torch.save(mlp().state_dict(), path)
    assert_refused(mlp(), path, "not a safetensors file")
    with pytest.raises(FileNotFoundError):
        sk.load(mlp(), path.with_name("absent"))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: file.tensors["2.col"][-1:].fill_(30), "between 0 and 29"),
        (lambda file: file.tensors["2.crow"][1:2].fill_(-5), "crow"),
        (lambda file: file.tensors["0.bitmap"].zero_(), "another pattern"),
        (lambda file: file.tensors.update({"0.bitmap": file.tensors["0.bitmap"][1:]}), "words"),
        (lambda file: file.tensors.pop("0.bias"), "0.bias"),
        (lambda file: file.tensors.update(extra=torch.ones(1)), "extra"),
        (lambda file: file.tensors.update({"2.values": torch.ones(3)}), "values"),
        (lambda file: file.tensors.update({"2.col": file.tensors["2.col"].float()}), "float32"),
        (lambda file: file.layers["2"].update(form="ragged"), "ragged"),
        (lambda file: file.layers["2"].clear(), "damaged description"),
        (lambda file: file.ties.update(a="b"), "damaged description"),
    ],
)
def test_bad_contents_under_a_right_checksum_are_refused(spoil, cause, path):
    sk.save(model := sk.sparsify_(mlp(), 0.2), path)
    checkpoint = file_format.read(path)
    del checkpoint.tensors["2.bitmap"]
    checkpoint.tensors.update(model[2].state_dict(prefix="2."))
    spoil(checkpoint)
    file_format.write(checkpoint, path)
    assert_refused(mlp(), path, cause)
    assert_refused(sk.sparsify_(mlp(), 0.5), path, cause)


def test_a_file_for_another_model_is_refused(path):
    sk.save(sk.sparsify_(mlp(), 0.2), path)
    assert_refused(mlp()[:2], path, "no linear or convolutional layer named 2")
    assert_refused(mlp()[:2].append(nn.Linear(31, 10)), path, r"\[10, 31\], and \[10, 30\] in the file")
    assert_refused(mlp().append(nn.LayerNorm(10)), path, r"3\.weight")
    sk.save(SparseLinear(3, 3, density=0.5), path)
    assert_refused(nn.Linear(3, 3), path, "whole model")


@pytest.mark.parametrize("fault", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_file_and_nothing_else(fault, path, monkeypatch):
    def write_half(tensors, filename, metadata):
        filename.write_bytes(b"half")
        raise fault

    model = mlp()
    sk.save(model, path)
    monkeypatch.setattr(safetensors.torch, "save_file", write_half)
    with pytest.raises(type(fault)):
        sk.save(mlp(), path)
    assert list(path.parent.iterdir()) == [path]
    assert_same_state(sk.load(mlp(), path), model)


def test_saving_respects_the_umask_an_earlier_mode_and_a_link(path):
    ordinary, link = path.with_name("ordinary"), path.with_name("link")
    ordinary.touch()
    sk.save(mlp(), path)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    os.symlink(path, link)
    sk.save(nn.Linear(2, 2), link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    sk.load(nn.Linear(2, 2), path)


def test_what_cannot_be_saved_is_named(path):
    with pytest.raises(ValueError, match=r"'0\.weight' is on the meta device"):
        sk.save(built_on("meta", mlp), path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        sk.save(mlp(), path / "model")
    with pytest.raises(TypeError, match="model must be"):
        sk.save(mlp().state_dict(), path)
