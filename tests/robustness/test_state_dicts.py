"""Each layer is given state dicts with one entry spoiled."""

import pytest
import torch
from torch.testing import assert_close

from ..integration.layers import LAYERS
from ..support import on_reference
from .spoiling import is_clear, junk, spoiled

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

_FOR_FLOATS = "shorter", "a list"  # torch checks those


def without_fingerprints(state):
    return {key: each for key, each in state.items() if not key.endswith("fingerprint")}


def spoiled_states(state):
    """Without the fingerprints, which would catch most of these before the checks that are tested here."""
    state = without_fingerprints(state)
    for key, good in state.items():
        if key.rpartition(".")[2] not in ("scale", "canary") and not (
            key.endswith("weight") and good.shape == (1,)
        ):
            yield key, "missing", {name: each for name, each in state.items() if name != key}
            for how, changed in (spoiled(good) | junk(good)).items():
                if how in _FOR_FLOATS or not good.is_floating_point():
                    yield key, how, state | {key: changed}


def fault(model, state, key, x):
    before = {name: each.clone() for name, each in model.state_dict().items()}
    try:
        model.load_state_dict(state)
    except Exception as error:
        if not (is_clear(error) or "in loading state_dict" in str(error)):
            return repr(error)
        # Like torch's own, a layer may stop halfway. It must not be left with memory that nothing filled.
        for name, each in without_fingerprints(model.state_dict()).items():
            sources = [source[name] for source in (before, state) if torch.is_tensor(source.get(name))]
            plain = [source for source in sources if source.layout is torch.strided and not source.is_meta]
            if plain and not any(source.flatten().tolist() == each.flatten().tolist() for source in plain):
                return f"it was refused, but spoiled {name}"
        return None
    if key not in state:
        # nupic.torch saves no count, format 1 no rule and no sizes of a SupSup, and a supermask layer takes
        # the saved kind.
        return (
            None
            if key.endswith(("rows_seen", "rule"))
            or key.replace("sizes", "task_is_open") in state
            or key not in model.state_dict()
            else "it was accepted"
        )
    kept = model.state_dict()[key]
    if kept.dtype is not torch.bool and kept.flatten().tolist() != state[key].flatten().tolist():
        return "it was accepted, and changed"
    assert_close(model(x), on_reference(model, x), rtol=1e-4, atol=1e-4)
    return None


@pytest.mark.parametrize("name", LAYERS)
def test_a_spoiled_state_dict_loads_as_it_is_or_is_clearly_refused(name):
    entry, faults = LAYERS[name], []
    x = torch.randn(entry.shape)
    for key, how, state in spoiled_states(entry.used().state_dict()):
        if found := fault(entry.fresh().eval(), state, key, x):
            faults.append(f"{name} {key}, {how}: {found}")
    assert not faults, "\n".join(faults)
