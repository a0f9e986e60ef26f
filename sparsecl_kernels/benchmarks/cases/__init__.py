"""The table of cases, a module a family."""

from . import convolution, cuda, gates, masked, models, selection, sparse, supermask, wide, winners

CASES = [
    case
    for family in (sparse, masked, convolution, selection, gates, supermask, winners, wide, models, cuda)
    for case in family.CASES
]
