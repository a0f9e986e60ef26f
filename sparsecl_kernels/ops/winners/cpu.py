"""Products with sparse activations on the CPU."""

from .reference import topk_product, winners_dots, winners_outer, winners_product  # noqa: F401
