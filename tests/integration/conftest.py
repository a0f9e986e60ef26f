import re

import pytest

# Patterns of test names, each with the layer's fault. A mended one fails until its line is deleted.
KNOWN_FAULTS = {
    r"DDP-SupermaskLinear-frozen": "DDP resends a frozen supermask's words at every step",
    r"DDP-SupSup-finished": "DDP does not give every rank the first one's finished tasks",
    r"FSDP2-(SupermaskLinear(-density)?|SupermaskConv2d|SupSup.*)\]": "a sharded layer cannot load",
    r"(to_empty-|reset_parameters\[)SupSup": "to_empty fails on SupSup's tasks",
}


@pytest.fixture(autouse=True)
def _known_faults(request):
    for pattern, reason in KNOWN_FAULTS.items():
        if re.search(pattern, request.node.name):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
