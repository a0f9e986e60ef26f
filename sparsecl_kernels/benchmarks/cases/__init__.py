"""The table of cases, a module a family."""

from . import (
    bayesian,
    continual,
    convolution,
    cuda,
    dendritic,
    gates,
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
