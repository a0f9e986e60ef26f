"""Quantities of each example's own gradient, as BackPACK has them (Dangel, Kunstner and Hennig, 2020)."""
