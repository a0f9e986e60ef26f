"""Files that an earlier release wrote load whole, and give what they gave then."""

import json

import pytest
import torch
from torch.testing import assert_close

import sparsecl_kernels as sk

from .goldens import FOLDER, GOLDENS

OUTPUTS = dict(map(json.loads, (FOLDER / "outputs.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("name", GOLDENS)
def test_a_file_of_version_1_gives_its_outputs(name):
    golden, want = GOLDENS[name], torch.tensor(OUTPUTS[name], dtype=torch.float64)
    assert_close(
        golden.outputs(sk.load(golden.build(), FOLDER / f"{name}.safetensors")), want, rtol=1e-5, atol=1e-5
    )


def test_every_public_layer_has_a_file_and_every_file_a_model():
    public = {name for name in sk.nn.__all__ if isinstance(getattr(sk.nn, name), type)}
    public.remove("ShardedWideLinear")  # each rank saves what a WideLinear does
    assert public <= {name.partition("-")[0] for name in GOLDENS}
    assert {path.stem for path in FOLDER.glob("*.safetensors")} == GOLDENS.keys() == OUTPUTS.keys()
