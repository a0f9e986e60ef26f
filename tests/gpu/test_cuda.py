"""What only a real GPU can show: graphs, streams, synchronisation, races and offsets past 32 bits."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import sparsecl_kernels as sk
from sparsecl_kernels import functional

from ..integration.layers import LAYERS, train_step
from ..support import assert_rounded, on_reference

two_four = pytest.importorskip("sparsecl_kernels.ops.sparse.gpu.two_four")
pytestmark = pytest.mark.cuda

# Choosing a task returns a Python int.
every_layer = pytest.mark.parametrize("name", [name for name in LAYERS if name != "SupSup-inferring"])


def sparse_layer(dtype=torch.float32, **options):
    return sk.nn.SparseLinear(4099, 4100, device="cuda", dtype=dtype, **options)


# A layer and a batch for each route that the cost model takes by itself.
ROUTES = {
    "spmv": (lambda: sparse_layer(density=0.05), 3),
    "gaps": (lambda: sparse_layer(torch.bfloat16, density=0.4), 1),
    "row_groups": (lambda: sparse_layer(density=0.05), 29),
    "row_tiles": (lambda: sparse_layer(density=0.02), 1000),
    "blocks": (lambda: sparse_layer(torch.bfloat16, density=0.1, block=(64, 32)), 1000),
    "shared_tiles": (lambda: sparse_layer(torch.bfloat16, density=0.1), 100),
    "dense": (lambda: sparse_layer(torch.float16, density=0.5), 3000),
}


@contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def captured(run):
    """A graph of `run`, and the tensors that each replay fills."""
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, run()


def forward_and_backward(layer, x):
    out, trained = layer(x), [each for each in layer.parameters() if each.requires_grad]
    return out.detach(), *torch.autograd.grad(out, [x, *trained], out.detach())


@every_layer
def test_no_step_synchronises(name):
    model, x = LAYERS[name].used("cuda"), torch.randn(LAYERS[name].shape, device="cuda")
    with no_synchronisation():
        train_step(model, x)


@every_layer
def test_a_step_replays_from_a_graph(name):
    model, x = (
        LAYERS[name].used("cuda").eval(),
        torch.randn(LAYERS[name].shape, device="cuda", requires_grad=True),
    )
    graph, got = captured(lambda: forward_and_backward(model, x))
    x.detach().normal_()
    graph.replay()
    torch.testing.assert_close(got, forward_and_backward(model, x))


@pytest.mark.parametrize("route", ROUTES)
def test_large_products_plan_without_waiting_repeat_and_replay(route):
    build, batch = ROUTES[route]
    layer = build()
    x = torch.randn(batch, layer.in_features).to(layer.values).requires_grad_()
    with no_synchronisation():
        first = forward_and_backward(layer, x)
    graph, replayed = captured(lambda: forward_and_backward(layer, x))
    graph.replay()
    torch.testing.assert_close(replayed, first, rtol=0, atol=0)

    weight, wide, grad = layer.weight.double(), x.double(), first[0].double()
    wanted = (
        wide @ weight.T + layer.bias,
        grad @ weight,
        (grad.T @ wide)[layer.pattern.to_mask()],
        grad.sum(0),
    )
    for got, want in zip(first, wanted, strict=True):
        assert_rounded(got, want, scale=10 * want.abs().max().item())


def test_a_plan_from_one_stream_is_ready_on_another():
    layer, x = sparse_layer(density=0.02).requires_grad_(False), torch.randn(1000, 4099, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        first = layer(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        second = layer(x)
    torch.cuda.synchronize()
    assert torch.equal(first, second)


def test_compiled_graphs_keep_their_plans():
    layer, x = sparse_layer(density=0.02).requires_grad_(False), torch.randn(1000, 4099, device="cuda")
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    outs = [compiled(x).clone() for _ in range(4)]
    assert all(torch.equal(out, layer(x)) for out in outs)


@pytest.mark.parametrize("route", ROUTES)
def test_a_replay_reads_no_freed_memory_once_the_pattern_has_changed(route):
    build, batch = ROUTES[route]
    layer = build().requires_grad_(False)
    x = torch.randn(batch, layer.in_features).to(layer.values)
    graph, out = captured(lambda: layer(x))
    graph.replay()
    before = out.clone()
    other = sparse_layer(layer.values.dtype, density=0.001)
    layer.load_state_dict(other.state_dict() | {"bias": layer.bias})
    _over_freed_memory = [
        torch.full((1 << power,), -1, device="cuda") for power in range(8, 24) for _ in range(8)
    ]
    graph.replay()
    assert torch.equal(out, before)


def test_a_large_two_four_layer_reaches_the_sparse_tensor_cores_without_waiting():
    mask = torch.rand(8192, 2048, 4, device="cuda").argsort(2).view(8192, 8192) < 2
    dense = torch.nn.Linear(8192, 8192, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    layer, x = sk.nn.SparseLinear.from_dense(dense, mask), torch.randn(8191, 8192).to(dense.weight)
    with no_synchronisation():
        first = layer(x)
    torch.cuda.synchronize()
    with mock.patch.object(two_four, "multiply", wraps=two_four.multiply) as multiply:
        with no_synchronisation():
            second = layer(x)
        graph, replayed = captured(lambda: layer(x))
    graph.replay()
    assert multiply.call_count == 3
    assert torch.equal(replayed, second)
    assert_rounded(second[-64:], first[-64:], scale=100)


@pytest.mark.parametrize("batch", [64, 4096])
def test_a_fused_two_four_layer_replays_from_a_graph(batch):
    mask = torch.rand(4096, 1024, 4, device="cuda").argsort(2).view(4096, 4096) < 2
    layer = sk.nn.SparseLinear.from_dense(
        torch.nn.Linear(4096, 4096, device="cuda", dtype=torch.float16), mask
    )
    fused, x = sk.fuse(layer), torch.randn(batch, 4096).to(layer.values)
    graph, out = captured(lambda: fused(x))
    x.normal_()
    graph.replay()
    for got in out, fused(x):
        assert_rounded(got, layer(x), scale=100)


def test_a_temporal_memory_steps_without_waiting():
    memory, stream = sk.methods.TemporalMemory(device="cuda"), torch.rand(8, 2048, device="cuda") < 0.02
    with sk.use_backend("triton"), no_synchronisation():
        scores = memory(stream.repeat(12, 1))
    assert scores[:8].mean() == 1 > scores[-8:].mean()


def test_each_replay_draws_fresh_noise():
    log_alpha = torch.zeros(1000, device="cuda")
    graph, gates = captured(lambda: functional.hard_concrete(log_alpha))
    graph.replay()
    first = gates.clone()
    graph.replay()
    assert not torch.equal(first, gates)


def test_global_selection_neither_waits_nor_escapes_a_graph():
    scores = [torch.randn(size, device="cuda") for size in (3_000_001, 17, 500_000)]
    with no_synchronisation():
        functional.topk_mask(scores, 700_000)
    graph, masks = captured(lambda: functional.topk_mask(scores, 700_000))
    scores[0].normal_().round_()
    for _ in range(8):  # takes any pinned memory that was let go
        torch.zeros(9, dtype=torch.int64, pin_memory=True)
    graph.replay()
    for got, want in zip(masks, on_reference(functional.topk_mask, scores, 700_000), strict=True):
        assert torch.equal(got.words, want.words)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "shape", [(9001, 100), (999, 3001), (300, 16384), (300, 32768), (200, 50257), (2, 5_000_000)]
)
def test_many_programs_select_exactly(shape, dtype):
    x, k = torch.randn(shape, device="cuda", dtype=dtype), shape[1] // 9
    assert torch.equal(functional.k_winners(x, k), on_reference(functional.k_winners, x, k))


def test_products_follow_the_tf32_setting():
    layer = sparse_layer(density=0.1, block=(64, 64)).requires_grad_(False)
    x = torch.randn(1000, 4099, device="cuda")
    want = torch.nn.functional.linear(x.double(), layer.weight.double(), layer.bias.double())
    strict = (layer(x) - want).norm() / want.norm()
    torch.set_float32_matmul_precision("high")
    try:
        relaxed = (layer(x) - want).norm() / want.norm()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert strict < 2e-6 < 1e-4 < relaxed < 2e-3


def test_offsets_reach_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of GPU memory")
    x = torch.randn((1 << 19) + 8, 4096, device="cuda", dtype=torch.bfloat16)
    tail = x[-8:]
    assert torch.equal(functional.k_winners(x, 5)[-8:], functional.k_winners(tail, 5))
    assert torch.equal(
        functional.select_winners(x, 5).indices[-8:], functional.select_winners(tail, 5).indices
    )
    assert torch.equal(
        functional.hard_concrete(x, x, training=False)[-8:],
        functional.hard_concrete(tail, tail, training=False),
    )
    assert torch.equal(functional.supermask(x, x)[-8:], tail.relu())
    for options in {"density": 0.001}, {"density": 0.05, "block": (64, 64)}:
        layer = sk.nn.SparseLinear(4096, 4096, device="cuda", dtype=x.dtype, **options).requires_grad_(False)
        assert_rounded(layer(x)[-8:], tail.double() @ layer.weight.double().T + layer.bias)

    tail += 100
    mask = functional.topk_mask(x, tail.numel())
    assert mask.count() == tail.numel()
    assert (mask.words[-tail.numel() // 32 :] == -1).all()
    assert_rounded(functional.masked_linear(x[:1], x, mask)[:, -8:], x[:1].double() @ tail.double().T)
