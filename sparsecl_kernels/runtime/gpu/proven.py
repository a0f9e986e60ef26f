"""The kernels that have given right answers on a GPU. The "auto" back end chooses no other.

A name is a `Kernel.name`, or that and a variant of it. A new kernel stays out of this list, and so behind
`may_run`, until `bench/gpu.sh` has passed with it. A test fails if "auto" can launch an unlisted one.
"""

from ..backend import chosen_backend

_ON_AN_H100 = {
    "gates": ["gates", "open_chances"],
    "gaussian": ["sample"],
    "masked": ["apply", "masked_product"],
    "runtime": ["add_splits"],
    "selection": [
        *("block_maxima", "bracket", "count_positive", "count_stretches", "filter_candidates"),
        *("filter_elements", "finish", "gather_blocks", "keep", "list_winners", "select_in_registers"),
        "trace_back",
    ],
    "sparse": [
        *("block_sddmm", "block_spmm", "copy_rows", "expand", "pack", "row_groups", "row_tiles", "sddmm"),
        *("shared_tile_spmm", "spmv", "transpose"),
    ],
    "supermask": [
        *("interleave", "masked_sums", "signed_product", "signed_vector", "signs", "stacked_linear"),
        *("superpose", "terms_by_bit", "threshold"),
    ],
    "wide": ["collect", "spread", "sum_synapses"],
    "winners": ["dot_rows", "gather_rows", "sum_buckets"],
}
PROVEN = frozenset(f"{family}.{name}" for family, names in _ON_AN_H100.items() for name in names)


def may_run(*names: str) -> bool:
    """Whether all these kernels are proven, or the "triton" back end asks for every kernel."""
    return PROVEN.issuperset(names) or chosen_backend() == "triton"
