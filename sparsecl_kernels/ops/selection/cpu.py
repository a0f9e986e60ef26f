"""Selection on the CPU: the reference, until the C++ kernels replace it."""

from .reference import k_winners, keep_winners, select_winners, topk_mask  # noqa: F401
