"""The user's own data: an `.npz` file, or folders of images."""

import zipfile
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError

import numpy as np

from ...runtime.memory import machine_bytes
from ...runtime.units import format_bytes
from .dataset import Dataset, listed
from .image_folders import read_folders, visible
from .unpacking import DAMAGE

_ARRAYS = "x_train", "y_train", "x_test", "y_test"


def may_be_own(path: Path | None) -> bool:
    return path is not None and (path.is_dir() or path.suffix.lower() == ".npz")


def load_own(path: Path | None) -> Dataset:
    """Its `notes` tell the user how it was read."""
    if path is None or not path.exists():
        given = "" if path is None else f"; {path} does not exist"
        raise ValueError(f"this scenario needs --data: an .npz file or a folder of images{given}")
    archives = [path] if path.is_file() else [each for each in visible(path) if each.suffix.lower() == ".npz"]
    if len(archives) > 1:
        raise ValueError(f"{path} holds several .npz files; name one as --data")
    source = archives[0] if archives else path
    dataset = _read_npz(source) if archives else read_folders(source)
    counts = f"{len(dataset.train):,} training and {len(dataset.test):,} test examples"
    summary = f"{source} has {counts} of {len(dataset.classes)} classes: {listed(dataset.classes)}."
    return replace(dataset, notes=(summary, *dataset.notes))


def _read_npz(path: Path) -> Dataset:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            if size > machine_bytes() // 2:
                raise ValueError(f"it unpacks to {format_bytes(size)}, over half of this machine's memory")
            keys = {key.lower(): key for key in archive}
            arrays = [np.asarray(archive[keys[name]]) for name in _ARRAYS if name in keys]
    except (*DAMAGE, MemoryError, OverflowError, TypeError, SyntaxError, TokenError) as error:
        raise ValueError(f"{path} is not a readable .npz file of plain arrays: {error}") from error
    if len(arrays) < len(_ARRAYS):
        raise ValueError(
            f"{path} must hold {', '.join(_ARRAYS)}; it has {', '.join(keys.values()) or 'nothing'}"
        )
    return Dataset.from_arrays(path, *arrays)
