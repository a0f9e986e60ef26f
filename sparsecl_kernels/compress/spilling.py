"""Keeps activations that must wait in temporary files, so that they take no memory.

A spilled tensor is mapped from its file and stays valid, whoever reads it.
"""

from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

from ..runtime.torch_compat import base_of, tree_leaves

_SMALLEST_SPILLED = 1 << 16  # bytes


class Scratch(TemporaryDirectory):
    """A folder for storages."""

    def __init__(self) -> None:
        super().__init__(prefix="sparsecl-")
        self._numbers = count()

    def __enter__(self) -> "Scratch":
        return self

    def write(self, storage: UntypedStorage) -> Path:
        """Not through the mapping, where a full disk would be a crash and not an error."""
        path = Path(self.name, str(next(self._numbers)))
        path.write_bytes(torch.empty(0, dtype=torch.uint8).set_(storage).numpy().data)
        return path

    def pack(self, tensor: Tensor) -> Any:
        """With `unpack`, a pair of autograd's hooks for saved tensors. Weights stay where they are."""
        base = base_of(tensor)
        if not _can_spill(tensor) or (base.is_leaf and isinstance(base, torch.nn.Parameter)):
            return tensor.detach()
        return self.write(tensor.untyped_storage()), _layout(tensor)

    def unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        path, layout = packed
        tensor = _over(_mapped(path), *layout)
        path.unlink()
        return tensor


class Activations:
    """The tensors that one forward pass has made and still holds."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._tensors: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._files: dict[int, Path] = {}  # by the address of their mapping
        self._mappings: WeakValueDictionary[int, UntypedStorage] = WeakValueDictionary()

    def note(self, outputs: object, inputs: object) -> None:
        """Takes the results of a torch function, unless they are views of someone else's tensors."""
        for tensor in filter(_can_spill, tree_leaves(outputs)):
            address = _address(tensor)
            sources = [each for each in tree_leaves(inputs) if _can_spill(each) and _address(each) == address]
            if all(id(each) in self._tensors for each in sources):
                self._tensors.update({id(each): each for each in (tensor, base_of(tensor))})

    def nbytes(self) -> int:
        return sum(tensors[0].untyped_storage().nbytes() for tensors in self._by_storage().values())

    def spill(self) -> None:
        """What is in a file already is only mapped afresh, which gives up the pages that were read."""
        files = {}
        for address, tensors in self._by_storage().items():
            known = address in self._mappings
            path = self._files.pop(address) if known else self._scratch.write(tensors[0].untyped_storage())
            storage = _mapped(path)
            for tensor in tensors:
                tensor.data = _over(storage, *_layout(tensor))
            files[storage.data_ptr()] = path, storage
        self.release()
        for address, (path, storage) in files.items():
            self._files[address], self._mappings[address] = path, storage

    def release(self) -> None:
        """Unlinks the files. One that is still mapped lasts as long as its tensors."""
        self._mappings.clear()
        while self._files:
            self._files.popitem()[1].unlink()

    def _by_storage(self) -> dict[int, list[Tensor]]:
        groups: dict[int, list[Tensor]] = {}
        for tensor in filter(_can_spill, list(self._tensors.values())):
            groups.setdefault(_address(tensor), []).append(tensor)
        return groups


def _can_spill(tensor: Any) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_complex())
        and tensor.untyped_storage().nbytes() >= _SMALLEST_SPILLED
    )


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def _mapped(path: Path) -> UntypedStorage:
    return torch.from_file(
        str(path), shared=True, size=path.stat().st_size, dtype=torch.uint8
    ).untyped_storage()


def _over(storage: UntypedStorage, dtype: torch.dtype, *layout: Any) -> Tensor:
    return torch.empty(0, dtype=dtype).set_(storage, *layout)
