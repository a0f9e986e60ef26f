"""Unstructured weights on tensor cores: 128x128 tiles of the dense matrix exist only on the chip."""

import math
import warnings
from functools import cache, lru_cache
from importlib.resources import files
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from ....runtime.gpu.cards import Card, card_of
from ....runtime.gpu.hopper import HopperKernel
from ....runtime.gpu.launch import aligned, ceil_div, tile_for
from .matrix import Matrix, coordinates, offsets_of

SIDE = 128
MOST_TURNS = {16: 24, 32: 24, 64: 16, 128: 8}  # that fit in registers, by a block's samples
_THREADS = 256
_PIECE = 8  # of the inputs, that one copy moves


class Tiles(NamedTuple):
    """The entries listed tile by tile, and within a tile row by row."""

    starts: Tensor  # of each tile's entries
    shifts: Tensor  # for each row of each tile, from an entry's position in the list to that of its value
    places: Tensor  # of each entry in shared memory, in bytes


def lay_out(col: Tensor, crow: Tensor, columns: int) -> Tiles:
    row, column = coordinates(col, crow, columns)
    down, across = ceil_div(len(crow) - 1, SIDE), ceil_div(columns, SIDE)
    line, source = ((row // SIDE * across + column // SIDE) * SIDE + row % SIDE).sort(stable=True)
    starts = offsets_of(line, down * across * SIDE)
    shifts = source[starts.clamp_max(len(col) - 1)] - starts
    # As tensor cores read it: two panels of 64 columns, whose lines are swizzled in pieces of 16 bytes.
    places = (column & 64) << 8 | (row & 127) << 7 | (column & 63) << 1 ^ (row & 7) << 4
    return Tiles(starts[::SIDE].int(), shifts.int(), places.short()[source])


class Variant(NamedTuple):
    """What `shared_tiles.cu` is compiled for."""

    samples: int  # that a block takes
    splits: int  # the blocks that share a band's inputs
    turns: int  # the entries of a tile that a thread loads ahead
    blocks: int  # on a multiprocessor
    transposed: bool

    @property
    def shared_bytes(self) -> int:
        operands, shifts, sums = 2 * SIDE * (SIDE + self.samples), 8 * SIDE, 4 * self.samples * (SIDE + 4)
        return max(operands + shifts, sums)

    def source(self, dtype: torch.dtype) -> str:
        kind, count = "bf16" if dtype is torch.bfloat16 else "f16", self.samples // 2
        registers = ", ".join(f"%{each}" for each in range(count))
        capitals = {name.upper(): int(value) for name, value in self._asdict().items()} | {
            "MULTIPLY": f'"wgmma.mma_async.sync.aligned.m64n{self.samples}k16.f32.{kind}.{kind} '
            f'{{{registers}}}, %{count}, %{count + 1}, 1, 1, 1, {self.transposed:d}, 0;"',
            "SUMS": ", ".join(f'"+f"(sums[{each}])' for each in range(count)),
            "WIDEN": f'"cvt.f32.{kind} %0, %1;"',
            "NARROW": f'"cvt.rn.{kind}.f32 %0, %1;"',
        }
        definitions = "".join(f"#define {name} {value}\n" for name, value in capitals.items())
        return definitions + files(__package__).joinpath("shared_tiles.cu").read_text()


@lru_cache(maxsize=4096)
def variant_for(card: Card, batch: int, inputs: int, outputs: int, nnz: int, transposed: bool) -> Variant:
    samples = tile_for(batch, 16, 128)
    usual = min(SIDE, inputs) * min(SIDE, outputs) * nnz / (inputs * outputs)
    turns = math.ceil((usual + 3 * math.sqrt(usual)) / _THREADS)
    turns = min(2 if turns <= 2 else 4 * ceil_div(turns, 4), MOST_TURNS[samples])
    blocks = 4 if samples == 16 and turns <= 8 else 2
    # Clusters of more than two are slow unless there is room to spare.
    room = blocks * card.multiprocessors // (ceil_div(outputs, SIDE) * ceil_div(batch, samples))
    most = min(room if blocks == 4 or room < 4 else room // 2, ceil_div(inputs, SIDE), 8)
    return Variant(samples, 1 << (max(most, 1).bit_length() - 1), turns, blocks, transposed)


@cache
def _load(variant: Variant, dtype: torch.dtype, device: int) -> HopperKernel | None:
    try:
        return HopperKernel(variant.source(dtype), "shared_tile_spmm", _THREADS, variant.shared_bytes, device)
    except (ImportError, RuntimeError) as error:  # NVRTC is missing, or newer than the driver
        warnings.warn(
            f"sparse products take a slower route, as their Hopper kernel did not load: {error}", stacklevel=1
        )
        return None


def _variant(x: Tensor, matrix: Matrix, transposed: bool) -> Variant:
    outputs = matrix.columns if transposed else matrix.rows
    return variant_for(card_of(x.get_device()), x.shape[0], x.shape[1], outputs, matrix.nnz, transposed)


def loads(x: Tensor, matrix: Matrix, transposed: bool) -> bool:
    """Whether the kernel for this product compiles and loads."""
    return _load(_variant(x, matrix, transposed), x.dtype, x.get_device()) is not None


def spmm(
    out: Tensor, x: Tensor, values: Tensor, bias: Tensor | None, matrix: Matrix, transposed: bool
) -> None:
    (batch, inputs), outputs, variant = x.shape, out.shape[-1], _variant(x, matrix, transposed)
    x = aligned(pad(x, (0, -inputs % _PIECE)) if inputs % _PIECE else x)
    programs = variant.splits * ceil_div(outputs, SIDE) * ceil_div(batch, variant.samples)
    launch = cast(HopperKernel, _load(variant, x.dtype, x.get_device()))
    launch(programs, (out, x, values, bias, *matrix.plan(lay_out)), (*x.shape, outputs))
