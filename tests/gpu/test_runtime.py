"""What the GPU back ends do around their kernels, with stand-ins for torch's CUDA calls."""

import subprocess
import sys
import weakref
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from sparsecl_kernels import Pattern, use_backend
from sparsecl_kernels.functional import sparse_linear
from sparsecl_kernels.ops.sparse import reference
from sparsecl_kernels.runtime.backend import backend_module
from sparsecl_kernels.runtime.gpu import cards, graphs, plans
from sparsecl_kernels.runtime.plans import forget_plans

from .test_products import check_against_dense, gpu


class Graph:
    """Captures CPU tensors as if they were on a GPU. Those in `pooled` lie in the graph's own pool."""

    def capture(self, run, pooled=()):
        spans = sorted((each.data_ptr(), each.data_ptr() + each.nbytes) for each in pooled)
        bounds = [0, *(bound for span in spans for bound in span), 2**63]
        snapshot = [
            {"address": start, "total_size": end - start, "segment_pool_id": (index % 2, 0)}
            for index, (start, end) in enumerate(pairwise(bounds))
        ]
        with (
            mock.patch.multiple(graphs, capturing_graph=lambda: self),
            mock.patch.object(torch.Tensor, "is_cuda", True, create=True),
            mock.patch.multiple(
                torch.cuda,
                is_current_stream_capturing=lambda: True,
                get_allocator_backend=lambda: "native",
                memory_snapshot=lambda: snapshot[::-1],
                device=mock.MagicMock(),
            ),
        ):
            run()


def alive(references):
    return [each() is not None for each in references]


def test_a_graph_keeps_what_its_ops_read_but_nothing_in_its_pool():
    pattern, graph = Pattern.from_mask(torch.eye(3, dtype=torch.bool)), Graph()
    tensors = [torch.ones(2, 3), torch.ones(3), pattern]
    storages = [weakref.ref(each.untyped_storage()) for each in (*tensors[:2], pattern.crow, pattern.col)]
    graph.capture(lambda: sparse_linear(*tensors), pooled=tensors[:1])
    tensors.clear()
    del pattern
    assert alive(storages) == [False, True, True, True]
    del graph
    assert not any(alive(storages))


def test_a_graph_keeps_a_plan_that_its_pattern_has_forgotten():
    indices, graph = (torch.arange(4),), Graph()
    kept = plans.plan_for(indices, plans._pending, torch.neg)
    kept.plan = (-indices[0], 7)
    storage = weakref.ref(kept.plan[0].untyped_storage())
    del kept
    graph.capture(lambda: plans.device_plan(indices, torch.neg))
    forget_plans(indices[0])
    assert alive([storage]) == [True]
    del graph
    assert alive([storage]) == [False]


LATE_PLAN = """
import threading, torch
from unittest import mock
from sparsecl_kernels.runtime.gpu import plans

def late():
    threading.main_thread().join()
    with mock.patch.object(torch, "cuda"):
        print(plans._build_apart(lambda: "built"))

threading.Thread(target=late).start()
"""


def test_a_thread_that_outlives_the_main_one_can_plan():
    done = subprocess.run([sys.executable, "-c", LATE_PLAN], capture_output=True, text=True)
    assert done.stdout == "built\n", done.stderr


def test_a_plans_error_reaches_the_caller():
    with mock.patch.object(torch, "cuda"), pytest.raises(ZeroDivisionError):
        plans._build_apart(lambda: 1 / 0)


@pytest.mark.parametrize(
    ("capability", "hip", "module"),
    [
        ((8, 0), None, "gpu"),
        ((12, 0), None, "gpu"),
        ((7, 5), None, "reference"),
        ((9, 4), "7.0", "reference"),
    ],
)
def test_only_nvidias_cards_from_ampere_on_get_the_kernels(monkeypatch, capability, hip, module):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    tensor = SimpleNamespace(dtype=torch.float16, is_cpu=False, is_cuda=True, get_device=object)
    with use_backend("auto"):
        assert backend_module(tensor) == module


def test_other_gpus_multiply_a_dense_copy():
    pattern = Pattern.from_mask(mask := torch.rand(5, 7) < 0.5)
    with use_backend("reference"), mock.patch.object(reference, "_is_quicker_dense", return_value=True):
        check_against_dense(
            lambda x, values, bias: sparse_linear(x, values, pattern, bias),
            *(torch.randn(pattern.nnz), mask, 3),
            lambda values: values.new_zeros(mask.shape).masked_scatter(mask, values),
        )


def test_routes_follow_the_card():
    """An RTX 4090 has weaker tensor cores, and cannot run the Hopper kernel."""
    ada = cards.card_from((8, 9), 128, 2_520_000, 10_501_000, 384)

    def fastest(card, batch, density):
        problem = gpu.routes.Problem(card, batch, 8192, 8192, int(density * 8192**2), (1, 1), "half")
        return gpu.routes.spmm_routes(problem, False)[0]

    assert [fastest(card, 64, 0.1) for card in (cards.H100, ada)] == ["shared_tiles", "row_groups"]
    assert [fastest(card, 1024, 0.03) for card in (cards.H100, ada)] == ["dense", "row_tiles"]
