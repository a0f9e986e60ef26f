"""The dense product on the blocked kernel or oneDNN, where those are quicker than torch's choice."""

from .quickest import quickest_linear

dense_linear = quickest_linear
