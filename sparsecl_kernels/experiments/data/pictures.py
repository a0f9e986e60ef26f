"""Decodes a data set's image files to one size, one set of channels and one scale."""

import mimetypes
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps

from .unpacking import DAMAGE

_UNREADABLE = *DAMAGE, SyntaxError, TypeError, Image.DecompressionBombError
_LONGEST_SIDE = 64
_DEPTHS = 8, 10, 12, 14, 16, 32  # the bits that a file of 16 or 32 may really use


class Look(NamedTuple):
    """What all the images become."""

    size: tuple[int, int]
    grey: bool
    bits: int  # that the deeper images use
    background: int  # the grey level behind transparent pixels


def is_image(file: Path) -> bool:
    """By its name, so that a damaged image is an error and not a stray, or else by what Pillow finds."""
    named = Image.MIME.get(Image.registered_extensions().get(file.suffix.lower(), ""))
    if (named or mimetypes.guess_type(file)[0] or "").startswith("image/"):
        return True
    try:
        with Image.open(file) as image:  # Pillow also recognises video and HDF5, but cannot read them
            return image.format != "MPEG" and not isinstance(image, ImageFile.StubImageFile)
    except _UNREADABLE:
        return False


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except _UNREADABLE as error:
        raise ValueError(f"{file} is not a readable image: {error}") from error


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I")


def _loses_its_low_bytes(image: Image.Image) -> bool:
    """Pillow has no mode for 16-bit colour, and keeps the top 8 bits."""
    return not _is_deep(image) and any(";16" in str(tile[3]) for tile in getattr(image, "tile", ()))


def look_of(train: Sequence[Path], test: Sequence[Path]) -> Look:
    """One image cannot tell its depth, as it may only be dark, so all of them decide together."""
    sizes, grey, brightest, lightness = Counter[tuple[int, int]](), True, 0, 0.0
    narrowed: dict[Path, int] = {}
    for number, file in enumerate([*train, *test]):
        with _opened(file) as image:
            if number < len(train):
                sizes[image.size] += 1
                grey &= Image.getmodebase(image.mode) == "L"
            if _loses_its_low_bytes(image):
                narrowed[file] = int(np.asarray(image.convert("RGB")).max())
            if _is_deep(image):
                brightest = max(brightest, int(np.asarray(image).max()))
            elif image.has_transparency_data:
                level, alpha = np.asarray(image.convert("RGBA").convert("LA"), np.float32).T
                lightness += float(((level - 127.5) * alpha).mean()) * (alpha.min() < 255)
    if narrowed and max(narrowed.values()) < 64:
        raise ValueError(
            f"{next(iter(narrowed))} and others like it use few of their 16 bits a colour, and Pillow reads "
            "only the top 8; save them with 8 bits, or as an .npz file"
        )
    ((width, height), _), *_ = sizes.most_common(1)
    shrink = min(1, _LONGEST_SIDE / max(width, height))
    size = max(1, round(width * shrink)), max(1, round(height * shrink))
    bits = next(each for each in _DEPTHS if brightest < 2**each)
    return Look(size, grey, bits, 0 if lightness > 0 else 255)


def read_pixels(files: Sequence[Path], look: Look) -> np.ndarray:
    """`(files, channels, height, width)` from 0 to 255: uint8, or float32 if that would lose levels."""
    pixels = np.stack([_pixels(file, look) for file in files])
    return pixels.astype(np.uint8, copy=False) if _holds_bytes(pixels) else pixels


def _holds_bytes(pixels: np.ndarray) -> bool:
    return pixels.dtype == np.uint8 or bool((pixels == pixels.round().clip(0, 255)).all())


def _pixels(file: Path, look: Look) -> np.ndarray:
    with _opened(file) as image:
        image = ImageOps.exif_transpose(image)
        if image.mode == "F":
            raise ValueError("the range of its float pixels is unknown; save the data as an .npz file")
        if _is_deep(image):  # `convert` would clip it
            image = Image.fromarray((np.asarray(image) / ((2**look.bits - 1) / 255)).astype(np.float32))
        else:
            image = _opaque(image, look.background).convert("L" if look.grey else "RGB")
        pixels = np.atleast_3d(np.asarray(image.resize(look.size, Image.Resampling.BILINEAR)))
    return np.broadcast_to(pixels.transpose(2, 0, 1), (1 if look.grey else 3, *pixels.shape[:2]))


def _opaque(image: Image.Image, background: int) -> Image.Image:
    """On the background, unless the drawing would vanish against it."""
    if not image.has_transparency_data:
        return image
    for level in background, 255 - background:
        flat = Image.alpha_composite(Image.new("RGBA", image.size, (level,) * 3), image.convert("RGBA"))
        if flat.getcolors(1) is None:
            return flat
    return Image.alpha_composite(Image.new("RGBA", image.size, (background,) * 3), image.convert("RGBA"))
