"""The user's own data: an `.npz` file, or folders of images."""

import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np
from PIL import Image, ImageOps

from ...runtime.memory import machine_bytes
from ...runtime.units import format_bytes
from .dataset import Dataset
from .unpacking import DAMAGE

_ARRAYS = "x_train", "y_train", "x_test", "y_test"
_IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
_TRAIN_FOLDERS = "train", "training"
_TEST_FOLDERS = "test", "testing", "val", "valid", "validation"
_TEST_SHARE = 5  # one in so many of each class, when there is no test folder
_LONGEST_SIDE = 64

Labelled = list[tuple[Path, str]]


def load_own(path: Path | None) -> Dataset:
    if path is None or not path.exists():
        given = "" if path is None else f"; {path} does not exist"
        raise ValueError(f"this scenario needs --data: an .npz file or a folder of images{given}")
    if path.is_file():
        return _read_npz(path)
    archives = [each for each in _visible(path) if each.suffix.lower() == ".npz"]
    if len(archives) > 1:
        raise ValueError(f"{path} holds several .npz files; name one as --data")
    return _read_npz(archives[0]) if archives else _read_folders(path)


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


def _visible(folder: Path) -> list[Path]:
    return [each for each in sorted(folder.iterdir()) if not each.name.startswith((".", "__"))]


def _files_under(folder: Path) -> Iterator[Path]:
    for each in _visible(folder):
        if not each.is_dir():
            yield each
        elif not folder.resolve().is_relative_to(each.resolve()):  # a link may lead back up
            yield from _files_under(each)


def _labelled(folder: Path) -> Labelled:
    classes = [each for each in _visible(folder) if each.is_dir()]
    found = [
        (file, each.name)
        for each in classes
        for file in _files_under(each)
        if file.suffix.lower() in _IMAGE_SUFFIXES
    ]
    if not found:
        raise ValueError(f"{folder} must hold a folder of images for each class")
    inner = {frozenset(each.name for each in _visible(parent) if each.is_dir()) for parent in classes}
    if (
        len(inner) == 1
        and len(names := sorted(*inner)) > 1
        and all(file.parent not in classes for file, _ in found)
    ):
        raise ValueError(
            f"the classes in {folder} may be its folders or the ones that each of those holds, such as "
            f"{names[0]}; call the outer ones train and test, or put the images directly in them"
        )
    return found


def _train_and_test(root: Path) -> tuple[Labelled, Labelled]:
    folders = {each.name.lower(): each for each in _visible(root) if each.is_dir()}
    tests = [folders[name] for name in _TEST_FOLDERS if name in folders]
    # A class may be called "train" too, but then it holds images and no folders.
    trains = [folders[name] for name in _TRAIN_FOLDERS if name in folders]
    if trains and any(each.is_dir() for each in _visible(trains[0])):
        root = trains[0]
        if tests:
            return _labelled(root), _labelled(tests[0])
    train: Labelled = []
    test: Labelled = []
    seen = Counter[str]()
    for file, label in _labelled(root):
        seen[label] += 1
        (test if seen[label] % _TEST_SHARE == 2 else train).append((file, label))
    if not test:
        raise ValueError(f"{root} has one image a class, so none can be held out for testing")
    return train, test


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except (*DAMAGE, SyntaxError, TypeError, Image.DecompressionBombError) as error:
        raise ValueError(f"{file} is not a readable image: {error}") from error


def _read_folders(root: Path) -> Dataset:
    parts = _train_and_test(root)
    sizes, grey = Counter[tuple[int, int]](), True
    for file, _ in parts[0]:
        with _opened(file) as image:
            sizes[image.size] += 1
            grey &= Image.getmodebase(image.mode) == "L"
    ((width, height), _), *_ = sizes.most_common(1)
    shrink = min(1, _LONGEST_SIDE / max(width, height))
    size = max(1, round(width * shrink)), max(1, round(height * shrink))
    arrays = []
    for part in parts:
        arrays += [
            np.stack([_pixels(file, size, grey) for file, _ in part]),
            np.array([label for _, label in part]),
        ]
    return Dataset.from_arrays(root, *arrays)


def _pixels(file: Path, size: tuple[int, int], grey: bool) -> np.ndarray:
    """uint8 `(channels, height, width)`."""
    with _opened(file) as image:
        image = ImageOps.exif_transpose(image)
        if image.mode == "F":
            raise ValueError("the range of its float pixels is unknown; save the data as an .npz file")
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if "A" in image.getbands() or "transparency" in image.info:  # the drawing may lie in alpha alone
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        pixels = np.asarray(image.convert("L" if grey else "RGB").resize(size, Image.Resampling.BILINEAR))
    return np.atleast_3d(pixels).transpose(2, 0, 1)
