import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsecl_kernels.ops.attention import attention


def by_formula(query, key, value, mask=None, causal=False, scale=None):
    query, key, value = (each.double().cpu() for each in (query, key, value))
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query @ key.mT * (scale or 1 / math.sqrt(query.shape[-1]))
    if mask is not None:
        mask = mask.cpu()
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
    return scores.softmax(-1).nan_to_num(0) @ value


def heads_of(batch, heads, tokens, width, device="cpu"):
    """As a projection leaves them: side by side, among other columns."""
    return torch.randn(batch, tokens, heads + 1, width, device=device)[:, :, 1:].transpose(1, 2)


def mask_of(kind, batch, heads, queries, keys):
    if kind == "padding":
        return (torch.arange(keys) < torch.randint(keys + 1, (batch, 1)))[:, None, None]
    if kind == "left padding":
        kept = torch.arange(keys) >= torch.randint(keys, (batch, 1))
        return kept[:, None, None].expand(batch, 1, queries, keys).contiguous()
    if kind == "scattered":
        return torch.rand(heads, keys, queries).mT < 0.5
    if kind == "bias":
        return torch.randn(1, heads, queries, keys).masked_fill(torch.rand(keys) < 0.3, -math.inf)
    return None


@settings(max_examples=40)
@given(
    sizes=st.tuples(
        st.integers(1, 2),
        st.sampled_from([(1, 1), (3, 3), (4, 2)]),
        st.sampled_from([1, 3, 4, 16, 17, 33, 70]),
        st.sampled_from([1, 7, 16, 129, 300]),
        st.sampled_from([1, 5, 32, 40, 128]),
        st.sampled_from([3, 16, 72]),
    ),
    kind=st.sampled_from([None, "padding", "left padding", "scattered", "bias"]),
    causal=st.booleans(),
    int16=st.booleans(),
)
def test_it_follows_the_formula(device, sizes, kind, causal, int16):
    batch, (heads, key_heads), queries, keys, width, value_width = sizes
    query = heads_of(batch, heads, queries, width, device)
    key, value = (heads_of(batch, key_heads, keys, each, device) for each in (width, value_width))
    mask = mask_of(kind, batch, heads, queries, keys)
    out = attention(query, key, value, mask if mask is None else mask.to(device), causal=causal, int16=int16)
    assert out.transpose(1, 2).is_contiguous()
    expected = by_formula(query, key, value, mask, causal)
    torch.testing.assert_close(out.double().cpu(), expected, rtol=0, atol=5e-3 if int16 else 1e-5)


@pytest.mark.parametrize("int16", [False, True])
def test_threads_share_long_sequences_of_unequal_tokens(threaded, int16):
    query, key, value = (heads_of(1, 2, 200, 64) for _ in range(3))
    value = value * torch.logspace(-6, 3, 200)[:, None]
    out, expected = (
        attention(query, key, value, causal=True, int16=int16),
        by_formula(query, key, value, None, True),
    )
    errors = (out - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < (3e-3 if int16 else 1e-5)


@pytest.mark.parametrize("width", [2, 64, 127, 128])
def test_int16_sums_do_not_overflow_at_their_largest(threaded, width):
    full = torch.full((1, 1, 256, width), 1 - 2**-20)
    key = full * torch.tensor([1.0, -1.0]).repeat_interleave(128)[:, None]
    torch.testing.assert_close(attention(full, key, key, int16=True, scale=9.0), full, rtol=1e-3, atol=0)


@pytest.mark.parametrize("int16", [False, True])
def test_what_a_query_may_not_see_changes_no_bit_of_its_result(threaded, int16):
    operands = [heads_of(1, 2, 40, 24) for _ in range(3)]
    changed = [torch.cat([each[:, :, :21], 1e3 * each[:, :, 21:]], 2) for each in operands]
    for options in {"causal": True}, {"mask": torch.arange(40) < 21}:
        first, second = (attention(*each, int16=int16, **options)[:, :, :21] for each in (operands, changed))
        assert first.equal(second)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("spoiled", range(3))
def test_nan_reaches_the_output(threaded, queries, spoiled):
    operands = [heads_of(1, 2, tokens, 8) for tokens in (queries, 9, 9)]
    operands[spoiled][0, 0, 0, 0] = math.nan
    for int16 in False, True:
        out = attention(*operands, int16=int16)
        assert out[0, 0, 0, 0].isnan()
        assert out[0, 1].isfinite().all()


def test_a_row_of_lowest_floats_weighs_its_keys_alike_as_in_torch(threaded):
    x, mask = heads_of(1, 1, 8, 4), torch.full((8, 8), torch.finfo().min)
    torch.testing.assert_close(attention(x, x, x, mask, int16=True), x.mean(2, keepdim=True).expand_as(x))


def test_empty_and_half_precision_operands():
    x = heads_of(2, 2, 5, 8)
    assert attention(x[:0], x[:0], x[:0]).shape == (0, 2, 5, 8)
    half = x.bfloat16()
    torch.testing.assert_close(
        attention(half, half, half).double(), by_formula(half, half, half), atol=0.03, rtol=0
    )


def test_operands_that_disagree_are_refused():
    x = heads_of(2, 4, 5, 8)
    with pytest.raises(ValueError, match="must agree"):
        attention(x, x[:, :3], x[:, :3])
    with pytest.raises(ValueError, match="must broadcast"):
        attention(x, x, x, torch.ones(5, 4))
    with pytest.raises(TypeError, match="mask must be bool"):
        attention(x, x, x, torch.ones(5, 5, dtype=torch.int64))
