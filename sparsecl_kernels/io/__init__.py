"""Saving and loading models."""

from .checkpoint import load, save

__all__ = ["load", "save"]
