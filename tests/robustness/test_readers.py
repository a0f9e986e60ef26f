"""Damaged and absurd files: each reader gives what the file holds, or a ValueError that names the file."""

import gzip
import io
import json
import random
import struct
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import sparsecl_kernels as sk
from sparsecl_kernels.benchmarks.smtx import read_smtx
from sparsecl_kernels.experiments.data.omniglot import read_characters
from sparsecl_kernels.experiments.data.own_data import load_own
from sparsecl_kernels.experiments.public_data import load_public, read_idx
from sparsecl_kernels.io import file_format

from ..experiments.files import arrays, idx_bytes
from .capped import measures_memory, memory_cap

pytestmark = pytest.mark.filterwarnings("ignore::Warning:(PIL|numpy)")

EDITS = 100
ARRAYS = dict(zip(("x_train", "y_train", "x_test", "y_test"), arrays(2, 4, 2), strict=True))
SMTX = b"3, 5, 4\n0 3 3 4\n0 2 4 1\n"
ZEROS = gzip.compress(bytes(1 << 20), 1)


def written(write, *arguments, **options):
    write(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def zipped(members, claimed_size=None):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
        archive.infolist()[0].file_size = claimed_size or archive.infolist()[0].file_size
    return file.getvalue()


def npz(x_train, **options):
    return zipped(
        {f"{key}.npy": written(np.save, each) for key, each in ARRAYS.items()} | {"x_train.npy": x_train},
        **options,
    )


def picture(kind="PNG"):
    return written(Image.fromarray(ARRAYS["x_train"][0]).save, kind)


def read_npz(path):
    dataset = load_own(path)
    return [each.tolist() for part in (dataset.train, dataset.test) for each in (part.images, part.labels)]


def read_beside_good_images(path):
    if not (root := path.parent / "images").exists():
        for name in "a/0.png", "a/1.png", "b/0.png":
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(picture())
    path.replace(root / "b" / f"{path.name}.png")
    return load_own(root).test.images.tolist()


def read_drawings(path):
    return np.unique(read_characters(path, 8)[1], axis=1).tolist()


def model():
    return nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2))


# A reader, a good file, and whether a checksum covers its contents.
FILES = {
    "idx": (lambda path: read_idx(path).tolist(), lambda: idx_bytes(ARRAYS["y_train"].reshape(2, 2)), False),
    "idx.gz": (
        lambda path: read_idx(path).tolist(),
        lambda: gzip.compress(idx_bytes(ARRAYS["x_test"]), mtime=0),
        True,
    ),
    "smtx.gz": (lambda path: read_smtx(path).indices().tolist(), lambda: gzip.compress(SMTX, mtime=0), True),
    "npz": (read_npz, lambda: written(np.savez_compressed, **ARRAYS), True),
    "omniglot": (read_drawings, lambda: zipped({"a/b/1_1.png": picture()}), True),
    **{
        kind: (read_beside_good_images, lambda kind=kind: picture(kind), False)
        for kind in ("PNG", "TIFF", "BMP")
    },
}


def damaged(contents, count=EDITS):
    """Cut short, or with a few bytes changed, dropped or added."""
    draw = random.Random(0)
    for _ in range(count):
        at = draw.randrange(len(contents))
        patch = draw.choice([b"", b"\0", b"\xff", b"\xff" * 4, b"9", draw.randbytes(1), draw.randbytes(3)])
        yield (
            contents[:at]
            + patch
            + contents[at + draw.choice([0, 1, len(patch), len(patch), len(contents)]) :]
        )


def attempt(read, path, contents):
    path.write_bytes(contents)
    try:
        return read(path)
    except ValueError as error:
        refusal = str(error)
    assert path.name in refusal
    return None


@pytest.mark.parametrize("kind", FILES)
def test_a_damaged_file_is_read_rightly_or_named(kind, tmp_path):
    read, make, is_checked = FILES[kind]
    want = attempt(read, tmp_path / "given", make())
    found = [attempt(read, tmp_path / "given", each) for each in damaged(make())]
    assert want
    assert None in found
    assert not is_checked or all(each in (None, want) for each in found)


def test_a_damaged_array_inside_a_sound_archive_is_named(tmp_path):
    found = [
        attempt(read_npz, tmp_path / "given", npz(each))
        for each in damaged(written(np.save, ARRAYS["x_train"]))
    ]
    assert None in found


@pytest.mark.parametrize("field", file_format.Checkpoint._fields[1:])
def test_any_description_under_a_right_checksum_is_served_or_named(field, tmp_path):
    sk.save(good := sk.sparsify_(model(), 0.5, to="masked"), path := tmp_path / "given")
    checkpoint, x = file_format.read(path), torch.randn(4)
    layer = checkpoint.layers["0"]
    oddities = [
        None,
        7,
        "0",
        "0.bias",
        [],
        ["0.bias"],
        [[]],
        {},
        {"0": 7},
        {"0.bias": "1.bias"},
        {"": "0.bias"},
    ]
    oddities += [
        checkpoint.layers | {"0": layer | {key: each}}
        for key in layer
        for each in (None, [], "dense", "sparse")
    ]
    for oddity in oddities:
        file_format.write(checkpoint._replace(**{field: oddity}), path)
        if loaded := attempt(lambda path: sk.load(model(), path), path, path.read_bytes()):
            assert loaded(x).equal(good(x))


def absurd_array(shape):
    return written(
        np.lib.format.write_array_header_1_0, {"descr": "|u1", "fortran_order": False, "shape": shape}
    )


def absurd_tar():
    member = tarfile.TarInfo("train.bin")
    member.size = 1 << 32
    return gzip.compress(member.tobuf())


def safetensors(shape, size):
    header = json.dumps({"a": {"dtype": "U8", "shape": shape, "data_offsets": [0, size]}}).encode()
    return struct.pack("<Q", len(header)) + header


def idx_header(*shape):
    return gzip.compress(struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape))


BOMB = ZEROS * 1024  # gzip files add up, to a gigabyte here
ABSURD = {
    "idx, more than it claims": (read_idx, idx_header(2, 2) + BOMB, "holds more"),
    "idx, less than it claims": (read_idx, idx_header(1 << 15, 1 << 15), "holds less"),
    "idx, absurd claim": (read_idx, idx_header(1 << 31, 28, 28) + BOMB, r"2\^30"),
    "idx, no header": (read_idx, BOMB, "starts with"),
    "smtx, more than it claims": (read_smtx, gzip.compress(SMTX) + BOMB, "at most"),
    "smtx, absurd rows": (read_smtx, gzip.compress(b"1000000000, 1, 0\n") + BOMB, r"2\^28"),
    "smtx, absurd count": (read_smtx, gzip.compress(b"3, 5, 4000000000\n") + BOMB, "cannot have"),
    "smtx, no header": (read_smtx, BOMB, "three lines"),
    "npz, absurd shape": (load_own, npz(absurd_array((1 << 40, 28, 28))), "readable"),
    "npz, overflowing shape": (load_own, npz(absurd_array((1 << 70, 28))), "readable"),
    "npz, absurd member": (load_own, npz(b"", claimed_size=1 << 50), "memory"),
    "omniglot": (read_drawings, zipped({"a/b/1_1.png": b""}, 1 << 40), r"2\^30"),
    "cifar": (lambda path: load_public("cifar100", path.parent), absurd_tar() + BOMB, r"2\^30"),
    "checkpoint": (lambda path: sk.load(model(), path), safetensors([1 << 62, 1 << 62], 0), "damaged"),
}


@measures_memory
@pytest.mark.parametrize("kind", ABSURD)
def test_an_absurd_file_is_refused_under_a_memory_cap(kind, tmp_path):
    read, contents, cause = ABSURD[kind]
    (path := tmp_path / "cifar-100-binary.tar.gz").write_bytes(contents)
    with memory_cap(64 << 20), pytest.raises(ValueError, match=f"{path.name}.*{cause}"):
        read(path)
