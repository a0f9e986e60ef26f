"""Omniglot, from its two archives or their unpacked folders, as classes to learn after a background."""

import io
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from .dataset import Dataset, Examples
from .unpacking import DAMAGE, MOST_BYTES

PARTS = "images_background", "images_evaluation"
ALL = -1  # as a number of classes
_USUAL_CLASSES = 600
_VALIDATION_SHARE = 6  # at least one in so many characters of the background
_TEST_SHARE = 4  # of each character's drawings: the last 5 of 20


def find_parts(folder: Path) -> list[Path] | None:
    """Each part's archive or, failing that, its folder. An archive is whole, or else says that it is not."""
    present = {path.name.lower(): path for path in folder.iterdir()}
    found = [present.get(f"{part}.zip") or present.get(part) for part in PARTS]
    if any(found) and not all(found):
        raise ValueError(f"{folder} lacks {PARTS[found.index(None)]}, as a folder or a .zip file")
    return [path for path in found if path] or None


def load_omniglot(
    parts: list[Path], side: int, classes: int | None, seed: int, validate: bool
) -> tuple[Dataset, Examples]:
    """So many evaluation characters, in an order drawn from `seed`, and the background, which sets the scale.

    With `validate` the first few alphabets of the background take their place, at each quarter turn.
    """
    known, background = read_characters(parts[0], side)
    if validate:
        alphabets = [name.partition("/")[0] for name in known]
        last = alphabets[(len(known) - 1) // _VALIDATION_SHARE]
        held = alphabets.index(last) + alphabets.count(last)
        if held == len(known):
            raise ValueError(f"--validate holds out whole alphabets, and {parts[0]} has too few")
        names = [f"{name}/{90 * turns}" for turns in range(4) for name in known[:held]]
        drawings = np.concatenate([np.rot90(background[:held], turns, (2, 3)) for turns in range(4)])
        background = background[held:]
    else:
        names, drawings = read_characters(parts[1], side)
    classes = (
        min(_USUAL_CLASSES, len(names)) if classes is None else len(names) if classes == ALL else classes
    )
    if not 2 <= classes <= len(names):
        raise ValueError(f"--tasks must be between 2 and {len(names)} for this scenario; got {classes}")
    chosen = np.random.RandomState(np.random.MT19937(seed)).permutation(len(names))[:classes]
    tested = -(-drawings.shape[1] // _TEST_SHARE)
    train, test = _labelled(drawings[chosen, :-tested]), _labelled(drawings[chosen, -tested:])
    earlier = Dataset.from_arrays(parts[0], *_labelled(background), *_labelled(background[:, :1]))
    later = Dataset.from_arrays(parts[1], *train, *test)
    return replace(
        earlier, train=later.train, test=later.test, classes=[names[each] for each in chosen]
    ), earlier.train


def _labelled(drawings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    characters, each, *size = drawings.shape
    return drawings.reshape(characters * each, *size), np.arange(characters).repeat(each)


def read_characters(source: Path, side: int) -> tuple[list[str], np.ndarray]:
    """Sorted ALPHABET/CHARACTER names, and drawings: uint8 `(characters, each, side, side)`, ink high."""
    files = defaultdict[str, dict[str, bytes]](dict)
    for path, contents in _drawing_files(source):
        drawings = files["/".join(path.parts[-3:-1])]
        if drawings.setdefault(path.name.lower(), contents) != contents:
            raise ValueError(f"{source} holds two different drawings called {'/'.join(path.parts[-3:])}")
    if not files:
        raise ValueError(f"{source} holds no drawings: looked for ALPHABET/CHARACTER/NUMBER_NUMBER.png")
    names = sorted(files)
    fewest, most = (pick(names, key=lambda name: len(files[name])) for pick in (min, max))
    if len(files[fewest]) != len(files[most]):
        raise ValueError(
            f"{source} has {len(files[fewest])} drawings of {fewest} and {len(files[most])} of {most}; "
            "each character needs the same number"
        )
    pixels = [
        [
            _pixels(contents, side, f"{name}/{file} in {source}")
            for file, contents in sorted(files[name].items())
        ]
        for name in names
    ]
    return names, 255 - np.array(pixels)


def _is_drawing(path: PurePosixPath) -> bool:
    """By Omniglot's names, as 0709_01.png, which leaves out thumbnails and copies."""
    hidden = any(part.startswith((".", "__")) for part in path.parts)
    named = path.suffix.lower() == ".png" and path.stem.replace("_", "", 1).isdigit()
    return named and len(path.parts) >= 3 and not hidden


def _drawing_files(source: Path) -> Iterator[tuple[PurePosixPath, bytes]]:
    if source.is_dir():
        for file in source.rglob("*"):
            if _is_drawing(path := PurePosixPath(file.relative_to(source).as_posix())):
                yield path, file.read_bytes()
        return
    try:
        with zipfile.ZipFile(source) as archive:
            if sum(member.file_size for member in archive.infolist()) > MOST_BYTES:
                raise ValueError("it would unpack to more than 2^30 bytes")
            for member in archive.infolist():
                if _is_drawing(path := PurePosixPath(member.filename)):
                    yield path, archive.read(member)
    except DAMAGE as error:
        raise ValueError(f"{source} is damaged, or is not a zip archive: {error}") from error


def _pixels(contents: bytes, side: int, name: str) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(contents), formats=["PNG"]) as image:
            return np.asarray(image.convert("L").resize((side, side), Image.Resampling.LANCZOS))
    except (*DAMAGE, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{name} is not a readable image: {error}") from error
