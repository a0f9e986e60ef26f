"""The table of cases, a module a family."""

from . import (
    bayesian,
    continual,
    convolution,
    cuda,
    dendritic,
    gates,
    int8,
    masked,
    methods,
    models,
    modules,
    regrowth,
    selection,
    sparse,
    supermask,
    wide,
    winners,
)

CASES = [
    case
    for family in (
        sparse,
        masked,
        convolution,
        int8,
        selection,
        gates,
        supermask,
        winners,
        wide,
        modules,
        models,
        methods,
        regrowth,
        continual,
        bayesian,
        dendritic,
        cuda,
    )
    for case in family.CASES
]
