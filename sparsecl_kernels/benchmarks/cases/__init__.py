"""The table of cases, a module a family."""

from . import convolution, cuda, gates, masked, models, selection, sparse, supermask

CASES = [
    case
    for family in (sparse, masked, convolution, selection, gates, supermask, models, cuda)
    for case in family.CASES
]
