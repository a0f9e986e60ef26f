"""Strategies and comparisons that the tests share."""

import torch
from hypothesis import strategies as st

from sparsecl_kernels import use_backend

DTYPES = [torch.float32, torch.bfloat16, torch.float16]

dtypes = st.sampled_from(DTYPES)
seeds = st.integers(0, 2**31)
layouts = st.sampled_from(["contiguous", "transposed", "stepped", "offset"])


def relaid(tensor, layout):
    """The same values under other strides, or at an unaligned address."""
    if layout == "transposed" and tensor.dim() > 1:
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "stepped":
        return torch.stack([tensor, torch.zeros_like(tensor)], dim=-1)[..., 0]
    if layout == "offset":
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    return tensor


def on_reference(function, *args, **kwargs):
    with use_backend("reference"):
        return function(*args, **kwargs)


def exact(tensor):
    """A float64 copy on the CPU, a leaf that needs a gradient if `tensor` does."""
    return tensor.detach().cpu().double().requires_grad_(tensor.requires_grad)


def assert_rounded(got, want, scale=None):
    """`got` is the float64 `want`, but for rounding in its own dtype and float32 sums.

    `scale` is the size of the terms that were summed: the largest of `want`, by default.
    """
    assert got.shape == want.shape
    want = want.detach().cpu().double()
    if scale is None:
        scale = want.nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
    info = torch.finfo(got.dtype)
    atol = 1e-5 * scale + info.smallest_normal * info.eps
    torch.testing.assert_close(
        got.detach().cpu().double(), want, rtol=2 * info.eps, atol=atol, equal_nan=True
    )


def saved_bytes(run):
    """The bytes that autograd saves for backward while `run` runs, each storage counted once."""
    storages = {}

    def count(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        run()
    return sum(storages.values())
