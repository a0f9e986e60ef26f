"""The cases for a GPU, at sizes that overflow its cache."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import cast

import torch
from torch import Tensor, nn

from ...baselines import selection as plain
from ...compress import fuse
from ...experiments.learners.dendrites import DendriticRecipe
from ...methods import TemporalMemory
from ...nn.sparse import SparseLinear
from ...ops.selection import k_winners, topk_mask
from ...ops.supermask import masked_sums
from ...runtime.backend import use_backend
from ...runtime.timer import Contender
from ..case import Case, Race, assert_matches
from . import dendritic, gates, masked, sparse, supermask

_WIDE, _HALF = (8192, 8192), torch.bfloat16


def _two_four(batch: int, device: torch.device) -> Race:
    dense = nn.Linear(*_WIDE, device=device, dtype=_HALF).requires_grad_(False)
    mask = torch.rand_like(dense.weight.view(-1, 4).float()).argsort(1).view(_WIDE) < 2
    layer, x = SparseLinear.from_dense(dense, mask), dense.weight.new_empty(batch, _WIDE[0]).normal_()
    compressed = torch.sparse.to_sparse_semi_structured(dense.weight.mul_(mask))
    baselines = {
        "dense": partial(dense, x),
        "torch 2:4": partial(nn.functional.linear, x, compressed, dense.bias),
    }
    layer(x)  # so that the call that is checked knows the pattern to be 2:4
    torch.cuda.synchronize(device)
    return Race(partial(layer, x), baselines)


def _fused(build: Callable[[torch.device], Race], device: torch.device) -> Race:
    """The same race of a layer's forward pass, with ours fused and each side in a CUDA graph."""
    race = build(device)
    ours = cast("partial[Tensor]", race.ours)
    baselines = {name: _replayed(run) for name, run in race.baselines.items()}
    return Race(_replayed(partial(fuse(cast(nn.Module, ours.func)), *ours.args)), baselines)


def _replayed(run: Contender) -> Contender:
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        run()
        with torch.cuda.graph(graph):
            out = run()

    def replay(_inputs: Contender = run) -> object:  # held, since the graph reads their addresses
        graph.replay()
        return out

    return replay


def _temporal_memory(steps: int, device: torch.device) -> Race:
    ours, stream = TemporalMemory(device=device), torch.rand(steps, 2048, device=device) < 0.02
    theirs = copy.deepcopy(ours)
    return Race(partial(ours, stream), {"plain PyTorch": use_backend("reference")(partial(theirs, stream))})


def _k_winners(shape: tuple[int, int], k: int, dtype: torch.dtype, device: torch.device) -> Race:
    x = torch.randn(shape, device=device, dtype=dtype)
    ours, unsorted = partial(k_winners, x, k), partial(plain.k_winners, x, k)

    def by_sorted_topk() -> Tensor:
        top = x.topk(k)
        return torch.zeros_like(x).scatter_(1, top.indices, top.values)

    def check() -> None:
        # `topk` has no rule for ties, so the winners are compared without their places.
        out = ours()
        assert_matches((out.sort().values, out), (unsorted().sort().values, x * (out != 0)))

    return Race(ours, {"topk": unsorted, "sorted topk": by_sorted_topk, "copy": x.clone}, check)


def _topk_mask(count: int, device: torch.device) -> Race:
    scores, k = torch.randn(count, device=device), count // 10
    baselines: dict[str, Contender] = {
        "topk": lambda: scores >= scores.topk(k, sorted=False).values.min(),
        "kthvalue": partial(plain.topk_mask, scores, k),
        "sort": lambda: scores >= scores.sort().values[-k],
    }

    def check() -> None:
        want = torch.zeros_like(scores, dtype=torch.bool)
        want[scores.argsort(descending=True, stable=True)[:k]] = True
        assert_matches(topk_mask(scores, k).to_bool(), want)

    return Race(partial(topk_mask, scores, k), baselines, check)


def _gates(count: int, device: torch.device) -> Race:
    race = gates.gates_race(count, True, device)
    # Forward and backward read five tensors of this size and write three.
    source, target = torch.empty(2, 4 * count, device=device)
    return replace(race, baselines={**race.baselines, "copy": partial(target.copy_, source)})


def _task_gradients(tasks: int, shape: tuple[int, int], device: torch.device) -> Race:
    stack, floats = supermask.random_masks(tasks, shape, device)
    weight, grad = torch.randn(2, *shape, device=device)
    baselines = {"float matrix": lambda: floats @ (weight * grad).flatten()}
    nbytes = {"ours": stack.nbytes, "float matrix": floats.nbytes}
    return Race(partial(masked_sums, weight, grad, stack), baselines, nbytes=nbytes)


def _k_winners_case(rows: int, n: int, k: int, dtype: torch.dtype = torch.float32) -> Case:
    label = f"k_winners {rows}x{n}, k={k}" + ", bfloat16" * (dtype is _HALF)
    return Case("selection", label, partial(_k_winners, (rows, n), k, dtype))


def _two_four_case(batch: int) -> Case:
    return Case("sparse", f"8192->8192, batch {batch}, 2:4, bfloat16", partial(_two_four, batch))


def _fused_case(case: Case) -> Case:
    return replace(case, label=f"{case.label}, fused, in a graph", build=partial(_fused, case.build))


def _on_host(case: Case) -> Case:
    return replace(
        case, label=f"host time: {case.label}", build=lambda device: replace(case.build(device), on_host=True)
    )


_CASES = [
    *(
        sparse.layer_case(_WIDE, *each, dtype=_HALF)
        for each in product((1, 4, 16, 64, 256, 1024, 4096), (0.005, 0.03, 0.1, 0.5, 0.9))
    ),
    *(_two_four_case(batch) for batch in (64, 4096)),
    *(_fused_case(_two_four_case(batch)) for batch in (64, 256, 4096)),
    *(_fused_case(sparse.layer_case(_WIDE, batch, 0.1, dtype=_HALF)) for batch in (64, 256, 4096)),
    sparse.layer_case(_WIDE, 2048, 0.05),
    sparse.layer_case(_WIDE, 2048, 0.05, backward=True),
    sparse.layer_case(_WIDE, 4096, 0.1, backward=True, block=(64, 64), dtype=_HALF),
    _on_host(sparse.layer_case((512, 512), 1, 0.1, dtype=_HALF)),
    _on_host(sparse.layer_case((512, 512), 256, 0.1, dtype=_HALF)),
    Case("masked", "8192->8192, batch 1, with backward", partial(masked.training_race, _WIDE, 1, 0.5, False)),
    _k_winners_case(65536, 1024, 32),
    _k_winners_case(4096, 16384, 64),
    _k_winners_case(4096, 8192, 400),
    _k_winners_case(16384, 3001, 100, dtype=_HALF),
    _k_winners_case(1024, 50257, 50),
    _k_winners_case(8, 1 << 22, 1000),
    _on_host(_k_winners_case(64, 512, 32)),
    Case(
        "selection",
        "topk_mask, 100M scores",
        partial(_topk_mask, 10**8),
    ),
    Case(
        "gates",
        "64M gates, with backward",
        partial(_gates, 64 << 20),
    ),
    Case(
        "supermask",
        "task gradients, 2,500 x 1024x1024",
        partial(_task_gradients, 2500, (1024, 1024)),
    ),
    Case(
        "supermask",
        "superpose 2,500 x 1024x1024, with backward",
        partial(supermask.superposition_race, 2500, (1024, 1024)),
    ),
    *(
        Case("supermask", f"frozen 8192->8192, batch {batch}", partial(supermask.frozen_race, *_WIDE, batch))
        for batch in (1, 32)
    ),
    Case(
        "dendritic",
        "dendrites step, 784-2048-2048, 10 segments",
        partial(dendritic.dendrites_race, DendriticRecipe(), 10, False),
    ),
    Case("continual", "temporal memory, 2048x32 cells, 50 steps", partial(_temporal_memory, 50)),
]
CASES = [replace(case, device_type="cuda", quick=True) for case in _CASES]
