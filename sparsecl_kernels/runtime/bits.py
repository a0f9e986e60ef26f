"""Bit packing. Element `i` is bit `i % 32` of int32 word `i // 32`, and spare bits are zero."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .torch_compat import are_transforms_active, is_tracing, may_intercept_ops

WORD_BITS = 32


def word_count(bits: int) -> int:
    return (bits + WORD_BITS - 1) // WORD_BITS


def full_words(count: int, device: torch.device) -> Tensor:
    """Those of `count` set bits."""
    words = torch.full((word_count(count),), -1, dtype=torch.int32, device=device)
    if used := count % WORD_BITS:
        words[-1] = (1 << used) - 1
    return words


def _numpy_can_read(tensor: Tensor) -> bool:
    """NumPy packs bits tens of times faster than torch's arithmetic, but no tracer can follow it."""
    if torch.compiler.is_compiling() or are_transforms_active():
        return False
    traced = may_intercept_ops() or is_tracing()
    return not traced and type(tensor) is Tensor and tensor.is_cpu and tensor.numel() > 0


def _byte_bits(device: torch.device) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=device)


def pack_bits(flags: Tensor) -> Tensor:
    """bool `(..., n)` to int32 `(..., word_count(n))`."""
    return _pack_apart(flags) if torch.compiler.is_compiling() else _pack(flags)


def _pack(flags: Tensor) -> Tensor:
    *leading, count = flags.shape
    words = torch.zeros(*leading, word_count(count), dtype=torch.int32, device=flags.device)
    if _numpy_can_read(flags):
        packed = np.packbits(flags.numpy(), axis=-1, bitorder="little")
        words.numpy().view(np.uint8)[..., : packed.shape[-1]] = packed
    elif words.numel():
        octets = pad(flags, (0, -count % WORD_BITS)).unflatten(-1, (-1, 8)).to(torch.uint8)
        words = (octets << _byte_bits(flags.device)).sum(-1, dtype=torch.uint8).contiguous().view(torch.int32)
    return words


# A compiled graph would write one mask after another into the same memory, under the first one's plans.
_LIBRARY = torch.library.Library("sparsecl", "FRAGMENT")
_LIBRARY.define("pack_bits(Tensor flags) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
_LIBRARY.impl("pack_bits", _pack, "CompositeExplicitAutograd")
torch.library.register_fake(
    "sparsecl::pack_bits",
    lambda flags: flags.new_empty(*flags.shape[:-1], word_count(flags.shape[-1]), dtype=torch.int32),
    lib=_LIBRARY,
)
_pack_apart = torch.ops.sparsecl.pack_bits.default


def unpack_bits(words: Tensor, count: int) -> Tensor:
    """int32 `(..., word_count(count))` to bool `(..., count)`."""
    if not words.numel():
        return words.new_zeros(*words.shape[:-1], count, dtype=torch.bool)
    octets = words.reshape(-1).contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    if _numpy_can_read(words):
        return torch.from_numpy(np.unpackbits(octets.numpy(), -1, count, "little").view(np.bool_))
    return (octets[..., None] >> _byte_bits(words.device) & 1).flatten(-2)[..., :count].bool().contiguous()


def count_bits(words: Tensor) -> Tensor:
    """The number of set bits in each word."""
    pairs = words - (words >> 1 & 0x55555555)
    nibbles = (pairs & 0x33333333) + (pairs >> 2 & 0x33333333)
    return ((nibbles + (nibbles >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24
