"""The wide ops on the CPU."""

from .reference import wide_dots, wide_outer, wide_product, wide_select  # noqa: F401
