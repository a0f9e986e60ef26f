"""The methods that `sparsecl run` knows: a module each, whose learners are `ON_KERNELS` and `PLAIN`."""

from importlib import import_module
from typing import Any

from ...runtime.checks import check_choice
from .bases.learner import Learner

METHODS = (
    "supsup",
    "edge-popup",
    "piggyback",
    "l0",
    "k-winners",
    "dpf",
    "snip",
    "early-bird",
    "rewind",
    "rigl",
    "set",
    "finetune",
    "joint",
    "replay",
    "ewc",
    "si",
    "mas",
    "selfless",
    "clnp",
    "ucb",
    "ucb-prune",
    "dendrites",
    "oml",
    "anml",
    "maml",
    "reptile",
    "temporal-memory",
)


def learner_class(method: str, plain: bool = False) -> type[Learner]:
    """The method on the kernels or, with `plain`, its baseline in plain PyTorch."""
    check_choice("the method", method, METHODS)
    module: Any = import_module(f".{method.replace('-', '_')}", __name__)
    return module.PLAIN if plain else module.ON_KERNELS
