"""Finds the classes, and the training and test images, in the user's folders."""

import csv
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from .dataset import Dataset, listed
from .pictures import is_image, look_of, read_pixels

_TRAIN_FOLDERS = "train", "training"
_TEST_FOLDERS = "test", "testing", "val", "valid", "validation", "eval", "evaluation", "dev"
_TEST_SHARE = 5  # one in so many of each class, when there is no test folder
_OUR_RESULTS = "run.json", "suite.json"

Labelled = list[tuple[Path, str]]


def read_folders(root: Path) -> Dataset:
    train, test, source = _train_and_test(root)
    files = [[file for file, _ in part] for part in (train, test)]
    look = look_of(*files)
    arrays: list[np.ndarray] = []
    for part, paths in zip((train, test), files, strict=True):
        arrays += read_pixels(paths, look), np.array([label for _, label in part])
    dataset = Dataset.from_arrays(root, *arrays)
    notes = [f"The test images are {source}."]
    if skipped := [str(each.relative_to(root)) for each in _unused(root, [*files[0], *files[1]])]:
        notes.append(f"Skipped: {listed(skipped)}.")
    return replace(dataset, notes=(*dataset.notes, *notes), look=look)


def visible(folder: Path) -> list[Path]:
    return [each for each in sorted(folder.iterdir()) if not each.name.startswith((".", "__"))]


def _subfolders(folder: Path) -> list[Path]:
    return [each for each in visible(folder) if each.is_dir()]


def _images_under(folder: Path) -> Iterator[Path]:
    if any((folder / name).exists() for name in _OUR_RESULTS):  # its plots are no class
        return
    for each in visible(folder):
        if each.is_dir():
            if not folder.resolve().is_relative_to(each.resolve()):  # a link may lead back up
                yield from _images_under(each)
        elif is_image(each):
            yield each


def _unused(root: Path, used: list[Path]) -> Iterator[Path]:
    """The files, and whole folders, that gave no image."""
    folders, files = {parent for file in used for parent in file.parents}, set(used)
    for folder in sorted(each for each in folders if each.is_relative_to(root)):
        yield from (each for each in visible(folder) if each not in folders and each not in files)


def _by_folder(folder: Path) -> Labelled:
    found = [(file, each.name) for each in _subfolders(folder) for file in _images_under(each)]
    classes = {folder / label for _, label in found}
    inner = {frozenset(each.name for each in _subfolders(parent)) for parent in classes}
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


def _by_annotations(folder: Path, annotations: Path) -> Labelled:
    """As in Tiny ImageNet, where each line has an image's name, its class and a box."""
    rows = csv.reader(annotations.read_text(encoding="utf-8-sig").splitlines(), delimiter="\t")
    labels = {row[0].strip(): row[1].strip() for row in rows if len(row) > 1}
    files = list(_images_under(folder))
    if unlisted := [file for file in files if file.name not in labels]:
        raise ValueError(f"{annotations} has no line with {unlisted[0].name}, a tab and its class")
    return [(file, labels[file.name]) for file in files]


def _test_images(folder: Path, classes: set[str]) -> Labelled:
    """None if they have no labels: they lie in the folder itself, or in one that is no class."""
    if (annotations := folder / f"{folder.name}_annotations.txt").exists():
        return _by_annotations(folder, annotations)
    found = _by_folder(folder)
    labels = {label for _, label in found}
    return [] if len(labels) == 1 and not labels <= classes else found


def _train_and_test(root: Path) -> tuple[Labelled, Labelled, str]:
    """And where the test images came from."""
    folders = {each.name.lower(): each for each in _subfolders(root)}
    # A class may be called "train" too, but then it holds images and no folders.
    trains = [folders[name] for name in _TRAIN_FOLDERS if name in folders and _subfolders(folders[name])]
    home = trains[0] if trains else root
    if not (found := _by_folder(home)):
        raise ValueError(
            f"{home} must hold a folder of images for each class, an .npz file, or the files of the "
            "public data set that --scenario names"
        )
    for folder in [folders[name] for name in _TEST_FOLDERS if name in folders] if trains else ():
        if test := _test_images(folder, {label for _, label in found}):
            return found, test, f"those in {folder.name}"
    train: Labelled = []
    test, seen = [], Counter[str]()
    for file, label in found:
        seen[label] += 1
        (test if seen[label] % _TEST_SHARE == 2 else train).append((file, label))
    if not test:
        raise ValueError(f"{home} has one image a class, so none can be held out for testing")
    return train, test, "every fifth of each class"
