"""Calls every Triton back end on meta tensors, at sizes on both sides of each rule that picks a launch.

Odd sizes and float32 come first: they need the most registers, and stand for the rest in the short check.
"""

import pkgutil
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import product
from typing import NamedTuple
from unittest import mock

import torch

import sparsecl_kernels as sk
from sparsecl_kernels.formats.pattern import index_dtypes
from sparsecl_kernels.ops.gates import gpu as gates
from sparsecl_kernels.ops.gaussian import gpu as gaussian
from sparsecl_kernels.ops.masked import gpu as masked
from sparsecl_kernels.ops.multitask import gpu as multitask
from sparsecl_kernels.ops.regrowth import gpu as regrowth
from sparsecl_kernels.ops.selection import gpu as selection
from sparsecl_kernels.ops.sparse import gpu as sparse
from sparsecl_kernels.ops.sparse_sparse import gpu as sparse_sparse
from sparsecl_kernels.ops.supermask import gpu as supermask
from sparsecl_kernels.ops.temporal_memory import gpu as temporal_memory
from sparsecl_kernels.ops.wide import gpu as wide
from sparsecl_kernels.ops.winners import gpu as winners
from sparsecl_kernels.runtime.bits import word_count
from sparsecl_kernels.runtime.gpu.launch import Kernel
from sparsecl_kernels.runtime.gpu.proven import may_run

from ..support import DTYPES

BATCHES = [1, 2, 3, 7, 13, 31, 50, 101, 1001, 8192]
LAYERS = [
    (301, 785),
    (8191, 8193),
    (15, 40_001),
    (70_001, 33),
    (3072, 768),
    (4100, 4100),
    (8192, 8192),
    (1 << 20, 1 << 20),
]


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def words(*shape):
    return meta(*shape[:-1], word_count(shape[-1]), dtype=torch.int32)


@contextmanager
def float32_as(precision):
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, precision
    yield
    torch.backends.cuda.matmul.fp32_precision = before


def call_gates(dtype):
    for count, seed, weighted in product([1001, 1024], [meta(dtype=torch.int64), None], [True, False]):
        x = meta(count, dtype=dtype)
        arguments = x, x if weighted else None, seed, 0.5, -0.1, 1.1
        gates.hard_concrete(*arguments)
        gates.hard_concrete_backward(x, *arguments, weighted)
        gates.hard_concrete_backward(meta(dtype=dtype).expand(count), *arguments, False)
        gates.expected_l0(x, 1.6)
        gates.expected_l0_backward(x, meta(), 1.6)


def call_gaussian(dtype):
    for count, mixture in product([1001, 1024], [[-1.4, 1.0, 5.7, 1.6e5], None]):
        x = meta(count, dtype=dtype)
        arguments = x, x, meta(dtype=torch.int64), mixture
        gaussian.gaussian_sample(*arguments)
        gaussian.gaussian_sample_backward(x, mixture and meta(), *arguments)


def call_selection(dtype):
    widths = [2**power - odd for odd in (1, 0) for power in (1, *range(3, 20), 24)]
    for n, (outer, inner) in product(widths, [(101, 1), (3, 1), (5, 3), (5, 49), (5, 256)]):
        x = meta(outer, n, inner, dtype=dtype)
        for boost, relu in (meta(n), True), (meta(outer, n, inner), False), (None, False):
            _, bits, _ = selection.k_winners(x, boost, n // 3 + 1, 1, 2, relu, relu)
        selection.keep_winners(x, bits, 1, 2)
        if inner == 1:
            selection.k_winners(meta(outer, 3, n, dtype=dtype), meta(3), 1, 1, 3, False, True)
            selection.select_winners(x[..., 0], None, 1 if n % 2 else n // 2, outer == 3)
            selection.k_winners(x, meta(n) if outer == 3 else None, 1, 1, 2, outer == 3, False)
            selection.topk_mask([meta(n, dtype=dtype)], 1, outer == 3)
            selection.topk_mask([meta(n, dtype=dtype)] * 2, n, outer == 3)


def call_sparse(dtype):
    blocks = [(1, 1), *product([16, 32, 64], repeat=2)]
    for (rows, columns), density in product(LAYERS, [1e-5, 0.003, 0.05, 0.4]):
        nnz = min(round(rows * columns * density) + 1, 2**29)
        wide, narrow = index_dtypes(nnz if nnz < 2**29 else 2**31, columns)  # torch cannot sum more on meta
        values, indices = meta(nnz, dtype=dtype), (meta(rows + 1, dtype=wide), meta(nnz, dtype=narrow))
        sparse.gather_values(sparse.scatter_values(values, *indices, columns), *indices)
        for batch, block in product(BATCHES, blocks):
            if block == (1, 1) or (batch in (13, 50, 8192) and density == 0.05):
                x, bias = meta(batch, columns, dtype=dtype), meta(rows, dtype=dtype) if batch % 2 else None
                out = sparse.sparse_product(x, values, bias, *indices, columns, *block, False)
                sparse.sparse_product_backward(out, x, values, *indices, *block)


def call_masks(dtype):
    for (rows, columns), batch in product(LAYERS[:-1], BATCHES):
        weight, mask = meta(rows, columns, dtype=dtype), words(rows * columns)
        x, bias = meta(batch, columns, dtype=dtype), meta(rows, dtype=dtype)
        out = masked.masked_product(x, weight, bias, mask, False, False)
        masked.masked_product(out, weight, None, mask, True, False)
        supermask.signed_linear(x, mask, mask, rows, 0.5)
        supermask.supermask(weight, weight, None, 0.0)
        stack = words(batch, rows * columns)
        supermask.superpose(weight, stack, meta(batch))
        supermask.superpose(weight[:9], words(batch, 9 * columns), meta(batch))
        supermask.masked_sums(weight, weight, stack)
        supermask.stacked_linear(x, weight, stack)
        supermask.stacked_linear(meta(1, columns, batch, dtype=dtype), weight, stack)
        with mock.patch.object(multitask, "reference"):  # it reads the tasks
            multitask.multitask_product(x, weight, bias, stack, meta(batch, dtype=torch.int64), False)
            multitask.multitask_product(x[:1], weight, None, mask, None, False)


def call_winners(dtype):
    for (units, features), batch, k in product(LAYERS[:-1], [3, 1001], [1, 3, 20, 300]):
        values, indices = meta(batch, k, dtype=dtype), meta(batch, k, dtype=torch.int64)
        weight, a = meta(units, features, dtype=dtype), meta(batch, features, dtype=dtype)
        winners.winners_product(
            values, indices, weight, meta(features, dtype=dtype) if k > 3 else None, False
        )
        winners.winners_dots(a, indices, weight)
        winners.winners_outer(values, indices, a, units)
        winners.winners_outer(values, indices, a[:, :1], units)
        wiring = (
            words(units * features) if k > 3 else None,
            meta(dtype=torch.int64),
            [units, 1 << 20, features, 0, features],
        )
        weight = weight if batch == 3 else None
        out = wide.wide_product(values, indices, None, weight, *wiring, False)
        wide.wide_dots(out, indices, None, weight, *wiring)
        wide.wide_outer(values, indices, None, out, *wiring, indices.flatten() if k > 1 else None)


def call_sparse_sparse(dtype):
    for (units, columns), has_bias in ((301, 785), True), ((2048, 2048), False):
        values, indices = meta(99_999, dtype=dtype), meta(3, 20, dtype=torch.int64)
        operands = meta(3, 20, dtype=dtype), indices, values, meta(units + 1, dtype=torch.int32)
        col, bias = meta(len(values), dtype=torch.int16), meta(columns, dtype=dtype) if has_bias else None
        out = sparse_sparse.fanout_product(*operands, col, bias, columns)
        sparse_sparse.fanout_product_backward(out, *operands, col)


def call_temporal_memory(dtype):
    for synapses in 32, 255:
        memory = sk.methods.TemporalMemory(synapses=synapses, segments=1024, device="meta")
        with mock.patch.object(temporal_memory, "reference"):  # it cannot run on meta tensors
            temporal_memory.advance(memory._segments(), memory.rules, meta(1, 2048, dtype=torch.bool), True)
            temporal_memory.predictive_cells(memory._segments(), memory.rules)


@mock.patch.object(regrowth, "reference", mock.Mock())  # it reads values
def call_regrowth(dtype):
    for (rows, columns), batch in product(LAYERS, [1, 1001]):
        wide, narrow = index_dtypes(nnz := rows * columns // 50, columns)
        regrowth.random_absent(
            meta(12, dtype=torch.int64), meta(rows + 1, dtype=wide), meta(nnz, dtype=narrow), columns, batch
        )
        if may_run(regrowth._filter_gradients.name):  # the loop around it reads values
            operands = meta(batch, columns, dtype=dtype), meta(batch, rows, dtype=dtype)
            regrowth.filter_strip(*operands, slice(3, 6), meta())


def call_ragged_winners(dtype):
    if not may_run("winners.pass_thresholds"):  # the plain route that stands in for these needs values
        return
    for (units, features), batch in product(LAYERS[:-1], [3, 1001]):
        values, indices = meta(batch * 7, dtype=dtype), meta(batch * 7, dtype=torch.int64)
        weight, a = meta(units, features, dtype=dtype), meta(batch, features, dtype=dtype)
        lengths, bias = meta(batch, dtype=torch.int64), meta(features, dtype=dtype) if batch > 3 else None
        winners.ragged_product(values, indices, weight, bias, False, lengths)
        winners.ragged_dots(a, indices, weight, lengths)
        winners.ragged_outer(values, indices, a, units, False, lengths)
        winners.ragged_outer(values, indices, a[:, :1], units, False, lengths)
        winners.passing(a, meta(features), batch > 3)


def plan_once(plans, indices, build, *settings):
    """Meta tensors have no address to keep a plan under, and planning on them is slow."""
    key = build, *settings, *map(len, indices)
    if key not in plans:
        plans[key] = build(*indices, *settings)
    return plans[key]


CALLS = [
    call_gates,
    call_gaussian,
    call_selection,
    call_sparse,
    call_masks,
    call_winners,
    call_sparse_sparse,
    call_temporal_memory,
    call_regrowth,
    call_ragged_winners,
]


class Launch(NamedTuple):
    kernel: Kernel
    args: tuple
    settings: dict


@mock.patch.object(sparse.matrix, "device_plan", partial(plan_once, {}))
def every_launch(backend, dtypes=DTYPES):
    launches = []

    def record(kernel, programs, *args, **settings):
        launches.extend([Launch(kernel, args, settings)] if programs else [])

    with sk.use_backend(backend), mock.patch.object(Kernel, "__call__", record):
        for dtype, call in product(dtypes, CALLS):
            call(dtype)
        with float32_as("tf32"):
            call_sparse(torch.float32)
            call_masks(torch.float32)
    return launches


def every_kernel():
    names = [each.name for each in pkgutil.walk_packages(sk.__path__, "sparsecl_kernels.")]
    modules = [import_module(name) for name in names if "gpu" in name.split(".")]
    return {each for module in modules for each in vars(module).values() if isinstance(each, Kernel)}
