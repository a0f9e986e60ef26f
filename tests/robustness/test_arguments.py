"""Every public call with spoiled arguments: the right answer, or a clear error that changes nothing."""

import inspect
import random
from typing import get_args

import pytest
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

import sparsecl_kernels as sk

from . import calls
from .method_calls import METHOD_CALLS
from .spoiling import HUGE, is_clear, junk, spoiled

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CALLS = calls.CALLS | METHOD_CALLS
PAIRS = 10
CONTAINERS = sk.BitMask | sk.MaskStack | sk.Pattern | sk.Winners | sk.RaggedWinners


def dense(value):
    """Containers as tensors, and floats as float64."""

    def convert(leaf):
        if isinstance(leaf, CONTAINERS):
            leaf = next(
                getattr(leaf, each) for each in ("to_bool", "to_mask", "to_dense") if hasattr(leaf, each)
            )()
        return leaf.detach().double() if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

    return tree_map(convert, value, is_leaf=lambda each: isinstance(each, CONTAINERS))


def defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def takes_none(function, name):
    parameter = inspect.signature(function).parameters.get(name)
    return parameter is not None and type(None) in get_args(parameter.annotation)


def states(call):
    held = getattr(call.function, "__self__", None), *call.arguments.values()
    modules = [each for each in held if isinstance(each, nn.Module)]
    return [
        str({key: value.tolist() for key, value in each.state_dict(keep_vars=True).items()})
        for each in modules
    ]


def changes(call):
    """`(name, how, value, whether it must be refused)` for each argument but flags, which take any truth."""
    optional = defaults(call.function)
    for name, value in (optional | call.arguments).items():
        if name == "dtype":
            yield name, "int64", torch.int64, "KWinners" not in str(call.function)
        elif not (isinstance(value, bool) or name == "device"):
            endless = HUGE if name in ("steps", "rounds") else ()  # counts of work, which take no memory
            yield from (
                (name, how, each, False)
                for how, each in spoiled(value).items()
                if how not in map(str, endless)
            )
            yield from (
                (name, *each, True) for each in junk(value).items() if (name, each[0]) != ("path", "text")
            )
            if optional.get(name, 0) is not None and not takes_none(call.function, name):
                yield name, "None", None, True


def fault(call, changed, is_junk):
    """What is wrong with the call's behaviour, or None."""
    arguments, before, made = call.arguments | changed, states(call), False
    try:
        result = call.function(**arguments)
        made = True
        got = dense(call.then(result))
    except Exception as error:
        too_large = any(type(each) is int and each in HUGE for each in tree_leaves(changed))
        if not (is_clear(error) or (too_large and not isinstance(error, AssertionError))) or not changed:
            return f"{type(error).__name__}: {error}"
        if not made:
            return None if states(call) == before else "it was refused, but changed the layer"
        got = None
    if is_junk:
        return "it was accepted"
    if got is None or call.answer is None or any(each.is_meta for each in tree_leaves(got)):
        return None
    try:
        want = dense(call.answer(**dense(defaults(call.function) | arguments)))
        torch.testing.assert_close(got, want, rtol=2e-3, atol=2e-3, equal_nan=True)
    except Exception as error:
        return f"it was accepted, but: {error!r}"
    return None


@pytest.mark.parametrize("name", CALLS)
def test_a_spoiled_call_is_right_or_clearly_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def fresh():
        torch.default_generator.manual_seed(0)
        return CALLS[name]()

    singles = list(changes(call := fresh()))
    plausible = [each for each in singles if not each[3]]
    pairs = [random.Random(seed).choices(plausible, k=2) for seed in range(PAIRS if plausible else 0)]
    faults = {}
    for trial in [[], *([each] for each in singles), *pairs]:
        call = call if name.partition("-")[0] in sk.functional.__all__ else fresh()
        changed = {argument: value for argument, _, value, _ in trial}
        if found := fault(call, changed, any(each[3] for each in trial)):
            faults[", ".join(f"{each[0]}: {each[1]}" for each in trial)] = found.splitlines()[0][:130]
    assert not faults, "\n".join(f"{name}({how}): {found}" for how, found in faults.items())


def test_every_public_name_is_in_the_table():
    public = {name: getattr(module, name) for module in (sk, sk.functional, sk.nn) for name in module.__all__}
    del public["ShardedWideLinear"]  # it needs a process group
    del public["update_boost_strength"]  # `model.apply` hands it anything, and it ignores all but its own
    del public["profile"]  # its inputs are the model's
    del public["load_run"]  # it needs a run's folder, and is tested with those
    wanted = {name for name, each in public.items() if callable(each)}
    wanted -= {"BitMask", "MaskStack", "Pattern"}  # these only wrap what their other constructors checked
    for name, kind in public.items():
        for method, function in inspect.getmembers(kind, callable) if isinstance(kind, type) else ():
            if (
                method[0] != "_"
                and method not in ("to", "register_parameter")
                and function.__module__.startswith("sparsecl_kernels")
            ):
                takes_arguments = inspect.signature(function).parameters.keys() - {"self"}
                wanted |= {f"{name}.{method}"} if takes_arguments else set()
    wanted |= set(sk.methods.__all__) - {"CapacityError", "Episode", "OnlineClassifier"}  # which others make
    assert not wanted - {name.partition("-")[0] for name in CALLS}
