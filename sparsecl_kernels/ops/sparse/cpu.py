"""Sparse products on the CPU."""

from .reference import *  # noqa: F403
