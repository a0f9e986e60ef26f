"""Reading files that may be damaged, or may unpack to far more than they seem to hold."""

import gzip
import lzma
import struct
import tarfile
import zipfile
import zlib
from pathlib import Path

# Of one file of a public data set, unpacked: several times the largest, and safe to hold.
MOST_BYTES = 1 << 30
# What the standard library raises for a damaged archive.
DAMAGE = (
    ValueError,
    OSError,
    EOFError,
    RuntimeError,
    struct.error,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    tarfile.TarError,
)
_PIECE = 1 << 22


def first_bytes(path: Path, count: int) -> bytearray:
    """At most so many, unpacked if need be. A browser may unpack a download and keep its name."""
    found = bytearray()
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        while piece := stream.read(min(_PIECE, count - len(found))):
            found += piece
    return found
