"""Finding and downloading the public data sets, and reading MNIST, Fashion-MNIST and CIFAR-100."""

import math
import re
import struct
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from .data.dataset import Dataset
from .data.image_folders import read_folders
from .data.omniglot import find_parts
from .data.unpacking import DAMAGE, MOST_BYTES, first_bytes

Found = TypeVar("Found")

_IDX_FILES = [
    f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
]
_LONGEST_IDX_HEADER = 20
_CIFAR_ARCHIVE = "cifar-100-binary.tar.gz"
_FIRST_CIFAR_CLASS = "apple"
_CIFAR_RECORD = 3074  # a coarse label, a fine one, and the pixels


class NotFound(ValueError):
    """--data does not hold the public data set that was asked for."""


@dataclass(frozen=True)
class Source(Generic[Found]):
    """`read(folder)` gives None if the files are not there. `checksums` are the MD5s of those at `url`."""

    read: Callable[[Path], Found | None]
    url: str
    checksums: dict[str, str]


def load_public(name: str, path: Path | None) -> Dataset:
    return _find(name, SOURCES[name], path)


def find_omniglot(path: Path | None) -> list[Path]:
    return _find("omniglot", OMNIGLOT, path)


def _find(name: str, source: Source[Found], path: Path | None) -> Found:
    """From the folder that holds the files, or one above it; without `path`, from a download that is kept."""
    root = _download(name, source) if path is None else path
    if not root.is_dir():
        raise NotFound(f"--data must be a folder with the files of {name}; {root} is not a folder")
    for folder in _candidates(root, name):
        if (found := source.read(folder)) is not None:
            return found
    raise NotFound(
        f"found no {name} in {root} or its {name} folder: looked for {next(iter(source.checksums))}"
    )


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]|gz$", "", name.lower())


def _candidates(folder: Path, name: str, depth: int = 2) -> Iterator[Path]:
    """Only folders named for the data set: MNIST and Fashion-MNIST have the same file names."""
    names = [_plain(name) + suffix for suffix in ("", "binary", "py", "master")] + ["raw", "python"]
    for child in sorted(folder.iterdir()) if depth else ():
        if child.is_dir() and _plain(child.name) in names:
            yield from _candidates(child, name, depth - 1)
    named_for = _plain((folder.resolve().parent if folder.name == "raw" else folder.resolve()).name)
    if named_for == _plain(name) or named_for not in map(_plain, SOURCES):
        yield folder


def _download(name: str, source: Source[Any]) -> Path:
    import pooch

    folder = Path(pooch.os_cache("sparsecl_kernels"), name)
    for file, checksum in source.checksums.items():
        try:
            pooch.retrieve(source.url + file, f"md5:{checksum}", file, folder)
        except (OSError, ValueError) as error:
            raise OSError(
                f"could not download {source.url + file}; "
                f"fetch it yourself and pass its folder as --data ({error})"
            ) from error
    return folder


def _read_idx_folder(folder: Path) -> Dataset | None:
    present = {_plain(path.name): path for path in sorted(folder.iterdir()) if path.is_file()}
    absent = [name for name in _IDX_FILES if _plain(name) not in present]
    if len(absent) == len(_IDX_FILES):
        return None
    if absent:
        raise ValueError(f"{folder} lacks {', '.join(absent)}")
    return Dataset.from_arrays(folder, *(read_idx(present[_plain(name)]) for name in _IDX_FILES))


def read_idx(path: Path) -> np.ndarray:
    """An IDX file of bytes, gzipped or not. No more is unpacked than its header claims."""
    try:
        header = first_bytes(path, _LONGEST_IDX_HEADER)
        zero, kind, dimensions = struct.unpack_from(">HBB", header)
        if (zero, kind) != (0, 8) or not 1 <= dimensions <= 4:
            raise ValueError(f"it starts with {bytes(header[:4])!r}")
        shape, start = struct.unpack_from(f">{dimensions}I", header, 4), 4 + 4 * dimensions
        if not 0 < (count := math.prod(shape)) <= MOST_BYTES:
            raise ValueError(f"it claims shape {shape}, and may hold from 1 to 2^30 bytes")
        values = np.frombuffer(first_bytes(path, start + count + 1), np.uint8, offset=start)
        if len(values) != count:
            raise ValueError(
                f"it claims shape {shape}, and holds {'more' if len(values) > count else 'less'}"
            )
    except DAMAGE as error:
        raise ValueError(f"{path} is damaged, or is not an IDX file of bytes: {error}") from error
    return values.reshape(shape)


def _read_cifar_folder(folder: Path) -> Dataset | None:
    names = "train.bin", "test.bin"
    if (folder / names[0]).is_file():
        contents = {name: (folder / name).read_bytes() for name in names}
    elif (folder / _CIFAR_ARCHIVE).is_file():
        contents = _untarred(folder / _CIFAR_ARCHIVE, names)
    elif all((folder / part / _FIRST_CIFAR_CLASS).is_dir() for part in ("train", "test")):
        return replace(read_folders(folder), notes=())
    else:
        return None
    arrays = []
    for name in names:
        if not contents.get(name) or len(contents[name]) % _CIFAR_RECORD:
            raise ValueError(f"{name} in {folder} must hold whole CIFAR-100 records of {_CIFAR_RECORD} bytes")
        records = np.frombuffer(contents[name], np.uint8).reshape(-1, _CIFAR_RECORD)
        arrays += [records[:, 2:].reshape(-1, 3, 32, 32), records[:, 1]]
    return Dataset.from_arrays(folder, *arrays)


def _untarred(path: Path, names: tuple[str, ...]) -> dict[str, bytes]:
    contents = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                if member.offset_data + member.size > MOST_BYTES:
                    raise ValueError(f"with {member.name} it would unpack to more than 2^30 bytes")
                if (name := Path(member.name).name) in names and (file := archive.extractfile(member)):
                    contents[name] = file.read()
    except DAMAGE as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    return contents


def _idx_source(url: str, *checksums: str) -> Source[Dataset]:
    return Source(_read_idx_folder, url, dict(zip(_IDX_FILES, checksums, strict=True)))


SOURCES = {
    "mnist": _idx_source(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
    "fashion-mnist": _idx_source(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
    "cifar100": Source(
        _read_cifar_folder,
        "https://www.cs.toronto.edu/~kriz/",
        {_CIFAR_ARCHIVE: "03b5dce01913d631647c71ecec9e9cb8"},
    ),
}
OMNIGLOT = Source(
    find_parts,
    "https://raw.githubusercontent.com/brendenlake/omniglot/master/python/",
    {
        "images_background.zip": "68d2efa1b9178cc56df9314c21c6e718",
        "images_evaluation.zip": "6b91aef0f799c5bb55b94e3f2daec811",
    },
)
