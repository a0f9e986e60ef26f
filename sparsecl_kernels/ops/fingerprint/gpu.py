"""A pattern is hashed once, which needs no kernel."""

from .reference import fingerprint as fingerprint
