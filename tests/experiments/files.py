"""Small data sets, written as users have them."""

import gzip
import struct

import numpy as np

IDX_NAMES = [f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


def arrays(classes=4, train=240, test=80):
    """`x_train, y_train, x_test, y_test`: 8x8 images, each its class's strokes with some missing."""
    random = np.random.default_rng(0)
    strokes, made = random.random((classes, 8, 8)) < 0.4, []
    for count in train, test:
        labels = (np.arange(count) % classes).astype(np.uint8)
        ink = random.integers(128, 256, (count, 8, 8), dtype=np.uint8) * (random.random((count, 8, 8)) < 0.9)
        made += [ink * strokes[labels], labels]
    return made


def idx_bytes(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, zipped=True, **sizes):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(IDX_NAMES, arrays(**sizes), strict=True):
        contents = idx_bytes(array)
        (folder / (name + ".gz" * zipped)).write_bytes(gzip.compress(contents) if zipped else contents)
    return folder


def write_npz(path, *contents):
    np.savez(path, **dict(zip(("x_train", "y_train", "x_test", "y_test"), contents, strict=False)))
    return path
