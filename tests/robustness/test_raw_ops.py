"""`torch.ops.sparsecl.*` has none of the public functions' checks, and an exported program calls it.

Whatever it is given, a kernel must stay inside its tensors, which the sanitizers check. It counts elements
and ignores shapes, so it need agree with the reference only where shapes and dtypes were left alone.
"""

from functools import cache

import pytest
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import sparsecl_kernels as sk
from sparsecl_kernels.formats import Int8Weight
from sparsecl_kernels.ops.attention import attention
from sparsecl_kernels.ops.dense import quick_linear
from sparsecl_kernels.ops.int8 import Norm, int8_conv2d, int8_feed_forward, int8_linear
from sparsecl_kernels.ops.tokenwise import add_and_norm, int8_embedding

from ..integration.layers import LAYERS
from ..support import on_reference
from .calls import FUNCTIONS, half_full, winners
from .spoiling import spoiled

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OPS = sorted(
    name.removeprefix("sparsecl::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("sparsecl::")
)
# These must agree with each other, so a back end may read either.
REDUNDANT = {"wide_gradients": ("indices", "slots", "at")}


class Recorder(TorchDispatchMode):
    """Keeps one call of each op for each choice of its flags and optional tensors, small and large."""

    def __init__(self):
        super().__init__()
        self.calls = {name: {} for name in OPS}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "sparsecl":
            kind = tuple(each if isinstance(each, bool) else each is None for each in args)
            kind += (tree_leaves(args)[0].numel() > 1000,)
            self.calls[op._opname].setdefault(
                kind, tree_map_only(Tensor, lambda each: each.detach().clone(), args)
            )
        return op(*args, **(kwargs or {}))


def differentiate(out, inputs):
    if outputs := [each for each in tree_leaves(out) if getattr(each, "requires_grad", False)]:
        torch.autograd.grad(sum(each.square().sum() for each in outputs), inputs, allow_unused=True)


def trained(model, shape):
    x = torch.randn(shape, requires_grad=True)
    differentiate(model(x), [x, *(each for each in model.parameters() if each.requires_grad)])


def int8_products():
    weight = Int8Weight.from_float(torch.randn(32), half_full(8, 8), torch.rand(8) + 0.5)
    x, bias = torch.randn(3, 8, requires_grad=True), torch.randn(8)
    int8_linear(x, weight, bias, residual=x, norm_before=Norm(bias), norm_after=Norm(bias, bias))
    int8_conv2d(torch.randn(2, 2, 4, 4), weight._replace(input_scales=None), 2, bias, padding=1)
    with pytest.raises(RuntimeError, match="for inference"):
        int8_feed_forward(x, weight, bias, weight, bias, activation="relu").sum().backward()


@cache
def good_calls():
    """What the public functions and layers, and their gradients, really pass: each op's first and last."""
    torch.manual_seed(0)
    with Recorder() as recorder:
        for make in FUNCTIONS.values():
            function, arguments, *_ = make()
            floats = [
                each
                for each in tree_leaves(arguments)
                if isinstance(each, Tensor) and each.is_floating_point()
            ]
            floats = [each.requires_grad_() for each in floats]
            differentiate(function(**arguments), floats)
        for entry in LAYERS.values():
            trained(entry.used(), entry.shape)
        for to in "sparse", "masked":  # large enough for the tiled kernels
            trained(model := sk.sparsify_(nn.Sequential(nn.Linear(70, 50)), 0.05, to=to), (40, 70))
            trained(sk.sparsify_(nn.Sequential(nn.Conv2d(16, 16, 3)), 0.05, to=to), (2, 16, 9, 9))
            differentiate(model[0].weight, list(model.parameters()))
        first_layer = sk.nn.SparseLinear(6, 4, density=0.5)
        differentiate(first_layer(torch.randn(3, 6)), [first_layer.values])
        wide = sk.nn.WideLinear(6, 9, fan_out=3, trainable=True)
        differentiate(wide(winners()), [wide.values])
        sk.nn.MaskedLinear(6, 4).to_dense()
        quick_linear(torch.randn(256, 256), torch.randn(256, 256), None)
        attention(*torch.randn(3, 2, 2, 6, 4), torch.rand(6, 6) < 0.7)
        rows = int8_embedding(
            torch.tensor([3, 0]), Int8Weight.from_float(torch.randn(5, 6), None, torch.rand(6))
        )
        add_and_norm([rows, rows[:1]], rows[0], rows[1], 1e-5, True)
        torch.ops.sparsecl.passing(torch.randn(3, 40), torch.rand(40), False)  # of a wide encoder's tiles
        torch.ops.sparsecl.winners_of_rows(torch.randn(3, 9), torch.randint(9, (3, 2)), None)
        int8_products()
        torch.ops.sparsecl.pack_bits(torch.rand(70) < 0.5)  # which only compiled code calls
    found = {name: list(calls.values()) for name, calls in recorder.calls.items()}
    return {name: calls[:1] + calls[1:][-1:] for name, calls in found.items()}


def attempt(function, *arguments):
    try:
        return tree_leaves(function(*arguments))
    except (ValueError, TypeError, IndexError, RuntimeError, ArithmeticError, MemoryError):
        return None


def is_comparable(good, changed):
    if isinstance(good, Tensor):
        return (good.shape, good.dtype, good.device) == (changed.shape, changed.dtype, changed.device)
    return type(good) is int and changed >= 0


def agree(got, want):
    return all(
        mine.shape == theirs.shape and torch.allclose(mine.double(), theirs.double(), 1e-3, 1e-3, True)
        for mine, theirs in zip(got, want, strict=True)
    )


@pytest.mark.parametrize("name", OPS)
def test_a_spoiled_op_raises_or_agrees_with_the_reference(name, threaded):
    op, faults = getattr(torch.ops.sparsecl, name).default, set()
    assert good_calls()[name], "nothing in `good_calls` reaches this op"
    for good in good_calls()[name]:
        for place, (argument, value) in enumerate(zip(op._schema.arguments, good, strict=True)):
            for how, changed in spoiled(value).items():
                arguments = [*good[:place], changed, *good[place + 1 :]]
                got = None if how.endswith("meta") else attempt(op, *arguments)
                if not (got and is_comparable(value, changed)) or argument.name in REDUNDANT.get(name, ()):
                    continue
                want = attempt(on_reference, op, *arguments)
                if not agree(got, want) if want else how.startswith("holding"):
                    faults.add(f"{argument.name}: {how}")
    assert not faults, f"{name}: {sorted(faults)}"
