"""Real patterns, from files of sparse matrices: `.smtx`, Matrix Market's `.mtx` and SciPy's `.npz`."""

import codecs
import io
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..experiments.data.unpacking import DAMAGE, first_bytes
from ..formats.pattern import Pattern
from ..formats.sparse_matrices import entries_of
from .case import Case
from .cases.sparse import pattern_case
from .smtx import MOST_BYTES, check_size, read_smtx

FAMILY = "patterns"

_BATCH = 256
_SUFFIX = re.compile(r"\.(smtx(\.gz)?|mtx(\.gz)?|npz)$", re.IGNORECASE)


def read_pattern(path: Path) -> Pattern:
    """The format goes by the file's first bytes, whatever its name. One that is damaged raises ValueError."""
    path.open("rb").close()  # a missing file is not a damaged one
    try:
        head = first_bytes(path, 64)
    except DAMAGE as error:
        raise ValueError(f"{path} cannot be unpacked: {error}") from error
    if head.startswith(b"PK"):
        return _read_with(_scipy_matrix, path, "SciPy .npz")
    if b"%%matrixmarket" in head.lower() or ".mtx" in map(str.lower, path.suffixes):
        return _read_with(_market_matrix, path, "Matrix Market")
    return read_smtx(path)


def _read_with(read: Callable[[Path], Any], path: Path, kind: str) -> Pattern:
    try:
        return entries_of(read(path))[0]
    except (*DAMAGE, KeyError, IndexError, TypeError, OverflowError) as error:
        raise ValueError(f"{path} is not a valid {kind} file: {error}") from error


def _market_matrix(path: Path) -> Any:
    from scipy.io import mminfo, mmread
    from scipy.sparse import coo_array

    if len(data := first_bytes(path, MOST_BYTES + 1)) > MOST_BYTES:
        raise ValueError(f"it may hold at most {MOST_BYTES:,} bytes")
    # Editors add a mark in front, drop the last line's end, or end lines as old Macs did.
    text = b"\n".join([*bytes(data).removeprefix(codecs.BOM_UTF8).strip().splitlines(), b""])
    rows, columns, count, *_ = mminfo(io.BytesIO(text))
    check_size(rows, columns, count)
    if count > len(text):
        raise ValueError(f"it is too short for the {count} entries that its header names")
    return coo_array(mmread(io.BytesIO(text)))


def _scipy_matrix(path: Path) -> Any:
    from scipy.sparse import load_npz

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MOST_BYTES:
            raise ValueError(f"it may hold at most {MOST_BYTES:,} bytes")
    matrix = load_npz(path)
    if matrix.ndim != 2:
        raise ValueError(f"its matrix must have 2 dimensions; got shape {matrix.shape}")
    check_size(matrix.shape[0], matrix.shape[1], 0)
    if hasattr(matrix, "check_format"):  # SciPy follows a compressed matrix's offsets unchecked
        matrix.check_format(full_check=True)
    return matrix


def pattern_cases(path: Path, device_type: str) -> list[Case]:
    """A case for a file, or for each file under a folder. All are read now, to name a bad one early."""
    if not path.is_dir():
        return [_case(path, path.name, device_type)]
    files = [file for file in sorted(path.rglob("[!.]*")) if _SUFFIX.search(file.name) and file.is_file()]
    if not files:
        raise ValueError(f"{path} holds no .smtx, .mtx or .npz file")
    return [_case(file, str(file.relative_to(path)), device_type) for file in files]


def _case(path: Path, name: str, device_type: str) -> Case:
    pattern = read_pattern(path)
    rows, columns = pattern.shape
    label = f"{columns}->{rows}, density {pattern.nnz / (rows * columns):.2g}, {_SUFFIX.sub('', name)}"
    return pattern_case(label, pattern, _BATCH, FAMILY, device_type)
