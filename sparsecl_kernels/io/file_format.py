"""The checkpoint file: safetensors, with a version, a description of the layers and a checksum."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..surgery.descriptions import FORMAT_VERSION

DRAFTS = ".saving-"  # how the name of a draft's folder starts
_VERSION, _CONTENTS, _CHECKSUM = "sparsecl_format_version", "sparsecl_contents", "sparsecl_sha256"


class Checkpoint(NamedTuple):
    """Tensors by their keys, and what a model needs to take them.

    `layers` describes the sparse and masked layers by name, `ties` maps a key to the one that it repeats, and
    `unsaved` lists the tensors that are no part of the state dict.
    """

    tensors: dict[str, Tensor]
    layers: dict[str, dict[str, Any]]
    ties: dict[str, str]
    unsaved: list[str]


def write(checkpoint: Checkpoint, path: Path) -> None:
    """Either replaces `path` whole or leaves it as it was."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    contents = json.dumps({name: getattr(checkpoint, name) for name in Checkpoint._fields[1:]})
    checksum = _checksum(contents, checkpoint.tensors)
    metadata = {"format": "pt", _VERSION: str(FORMAT_VERSION), _CONTENTS: contents, _CHECKSUM: checksum}
    target = path.resolve()
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    with tempfile.TemporaryDirectory(prefix=DRAFTS, dir=target.parent) as folder:
        draft, ordinary = Path(folder, "draft"), Path(folder, "ordinary")
        try:
            save_file(checkpoint.tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        ordinary.touch()
        shutil.copymode(target if target.exists() else ordinary, draft)  # safetensors ignores the umask
        draft.replace(target)


def read(path: Path) -> Checkpoint:
    """Raises ValueError unless the file is exactly what `write` wrote."""
    from safetensors import SafetensorError, safe_open

    path.open("rb").close()  # Python's errors name the path
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_version(metadata.get(_VERSION), path)
            # Copies, since these map the file, which may change later.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file: {error}") from error
    contents = metadata.get(_CONTENTS, "")
    if metadata.get(_CHECKSUM) != _checksum(contents, tensors):
        raise ValueError(f"{path} is damaged or was altered: its checksum does not match")
    try:
        checkpoint = Checkpoint(tensors, **json.loads(contents))
        described = all({"form", "shape"} <= layer.keys() for layer in checkpoint.layers.values())
        if not described or not {*checkpoint.ties.values(), *checkpoint.unsaved} <= tensors.keys():
            raise ValueError("it is incomplete")
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} has a damaged description of its contents: {error}") from error
    return checkpoint


def _check_version(version: str | None, path: Path) -> None:
    if version is None:
        raise ValueError(f"{path} has no format version, so `sparsecl_kernels.save` did not write it")
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "a newer file needs a newer sparsecl_kernels"
        )


def _checksum(contents: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(contents.encode())
    for key in sorted(tensors):
        tensor = tensors[key]
        digest.update(json.dumps([key, str(tensor.dtype), list(tensor.shape)]).encode())
        if tensor.numel():
            digest.update(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data)
    return digest.hexdigest()
