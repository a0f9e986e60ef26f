import re

import pytest

# Patterns of test names, each with the layer's fault. A mended one fails until its line is deleted.
KNOWN_FAULTS = {}


@pytest.fixture(autouse=True)
def _known_faults(request):
    for pattern, reason in KNOWN_FAULTS.items():
        if re.search(pattern, request.node.name):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
