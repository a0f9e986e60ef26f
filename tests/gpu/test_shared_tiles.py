"""The CUDA C++ product. Its plan is checked and its source compiled anywhere; it runs only on Hopper."""

import random
import re
from functools import cache
from unittest import mock

import pytest
import torch

from sparsecl_kernels import Pattern
from sparsecl_kernels.functional import sparse_linear
from sparsecl_kernels.runtime.gpu import hopper
from sparsecl_kernels.runtime.gpu.cards import H100

from .test_products import check_route, gpu, skewed_mask

shared_tiles = gpu.shared_tiles
on_hopper = pytest.mark.skipif(
    not (torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)),
    reason="needs a Hopper GPU",
)


def test_the_plan_puts_each_value_where_tensor_cores_read_it():
    mask = skewed_mask(261, 150)
    mask[128:256, :128] = False
    pattern = Pattern.from_mask(mask)
    starts, shifts, places = gpu.Matrix(pattern.crow, pattern.col, 150).plan(shared_tiles.lay_out)

    entry = torch.arange(pattern.nnz)
    tile, places = torch.bucketize(entry, starts, right=True) - 1, places.long()
    panel, line, piece, within = places // 16384, places // 128 % 128, places // 16 % 8, places % 16 // 2
    row, column = tile // 2 * 128 + line, tile % 2 * 128 + panel * 64 + (piece ^ line % 8) * 8 + within
    source = entry + shifts[tile * 128 + line]
    assert source.sort().values.equal(entry)
    assert torch.stack([row, column]).equal(pattern.indices()[:, source])


@pytest.mark.parametrize("samples", shared_tiles.MOST_TURNS)
def test_the_fullest_variants_neither_spill_nor_stall_the_tensor_cores(samples):
    pytest.importorskip("cuda.bindings")
    variant = shared_tiles.variant_for(H100, samples, 4096, 4096, 4096**2, samples in (32, 128))
    _, log = hopper.compiled(variant.source(torch.float16 if samples == 64 else torch.bfloat16))
    assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= 64  # none with NVRTC 13.0
    assert "serialized" not in log
    assert (variant.shared_bytes + 1024) * variant.blocks <= 228 * 1024


@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.parametrize("error", [RuntimeError, ModuleNotFoundError])
def test_the_next_route_serves_if_nvrtc_fails(device, error):
    x = torch.arange(3, dtype=torch.float16, device=device)
    with (
        mock.patch.object(shared_tiles, "HopperKernel", side_effect=error("no NVRTC")),
        mock.patch.object(shared_tiles, "_load", cache(shared_tiles._load.__wrapped__)),
        mock.patch.object(gpu.routes, "spmm_routes", return_value=["shared_tiles", "dense"]),
        pytest.warns(UserWarning, match="slower route.*no NVRTC"),
    ):
        assert sparse_linear(x, x, Pattern.from_mask(torch.eye(3, device=device) > 0)).tolist() == [0, 1, 4]


@on_hopper
@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(24))
def test_random_layers_equal_the_dense_product(seed):
    draw = random.Random(seed)
    rows, columns, batch = (round(2 ** draw.uniform(*powers)) for powers in ((1, 12), (1, 12), (0, 10)))
    mask = skewed_mask(rows, columns) & (torch.rand(rows, columns) < draw.choice([0.02, 0.3, 1]))
    mask[128:256, :256], mask[1, 0] = False, True
    dtype = draw.choice([torch.bfloat16, torch.float16])
    check_route("shared_tiles", mask, batch, dtype, "cuda", layout="offset")


@on_hopper
@pytest.mark.cuda
def test_overwritten_indices_stay_in_bounds():
    crow, col = (torch.randint(-(2**31), 2**31, (count,), device="cuda").int() for count in (301, 9000))
    x, values = torch.randn(5, 300, device="cuda").half(), torch.randn(9000, device="cuda").half()
    for transposed in False, True:
        shared_tiles.spmm(out := torch.empty_like(x), x, values, None, gpu.Matrix(crow, col, 300), transposed)
        assert out.isfinite().all()
