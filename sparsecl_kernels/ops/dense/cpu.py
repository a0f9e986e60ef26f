"""The dense product on oneDNN, where that is quicker than torch's choice."""

from .libraries import library_linear

dense_linear = library_linear
