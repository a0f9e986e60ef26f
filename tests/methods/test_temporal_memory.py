import copy

import pytest
import torch

import sparsecl_kernels as sk
from sparsecl_kernels.experiments.run.runner import Request, Run
from sparsecl_kernels.io.file_format import read
from sparsecl_kernels.methods import TemporalMemory

SMALL = {"activation_threshold": 3, "matching_threshold": 2, "new_synapses": 4, "synapses": 6}


def symbols(text, width=4, columns=104):
    """Each letter has `width` columns of its own."""
    letters = torch.tensor([ord(letter) - ord("A") for letter in text])
    return torch.arange(columns) // width == letters[:, None]


def present(memory, text):
    memory.reset()
    return memory(symbols(text).to(memory.active.device)).tolist()


def expected_after(memory, text):
    present(memory.eval(), text)
    return {chr(ord("A") + column // 4) for column in memory.predicted_columns().nonzero()[:, 0].tolist()}


def test_a_first_transition_worked_by_hand(device):
    """Each column of B grows a segment to A's four winners at 0.21. Three more showings make that 0.51."""
    memory = TemporalMemory(104, 3, segments=20, **SMALL, device=device)
    for permanence in 0.21, 0.31, 0.41, 0.51:
        assert present(memory, "AB") == [1, 1]
        assert memory.active.sum() == 12
        assert memory.permanence[:4].tolist() == [pytest.approx([permanence] * 4 + [0] * 2)] * 4
    assert (memory.num_segments, (memory.owner[:4] // 3).tolist()) == (4, [4, 5, 6, 7])
    assert (memory.presynaptic[:4, :4].sort().values // 3).tolist() == [[0, 1, 2, 3]] * 4
    assert present(memory, "AB") == [1, 0]
    assert memory.active.flatten().nonzero()[:, 0].tolist() == memory.owner[:4].tolist()
    present(memory, "AC")
    assert memory.permanence[0, 0].item() == pytest.approx(0.61 - 0.02)

    before = copy.deepcopy(memory.eval().permanence)
    present(memory, "A")
    halfway = sk.Winners(torch.ones(4), torch.tensor([6, 7, 8, 9]), 104).to(device)
    assert memory(halfway).tolist() == 0.5
    assert memory(torch.zeros(104, device=device)) == 0
    assert torch.equal(memory.permanence, before)


def test_it_tells_abcd_from_xbcy_and_keeps_them_after_others():
    memory = TemporalMemory(104, 8, segments=400, **SMALL)
    for pair in ("ABCD", "XBCY"), ("EFGH", "IFGJ"), ("KCBL", "MCBN"):
        for text in pair * 40:
            present(memory.train(), text)
        assert (expected_after(memory, "ABC"), expected_after(memory, "XBC")) == ({"D"}, {"Y"})
    assert expected_after(memory, "MCB") == {"N"}
    assert (present(memory, "ABCD"), present(memory, "ABCY")) == ([1, 0, 0, 0], [1, 0, 0, 1])


@pytest.mark.parametrize("segments", [3, 40, 2000])
def test_the_kernels_agree_with_the_reference_when_room_runs_out(segments, threaded):
    options = {"initial": 0.3, "increment": 0.15, "punishment": 0.11, "segments": segments}
    memory = TemporalMemory(21, 4, **SMALL, **options)
    codes = torch.rand(6, 21) < 0.25
    stream = codes[torch.randint(6, (8,))].repeat(12, 1) ^ (torch.rand(96, 21) < 0.03)
    twin = copy.deepcopy(memory)
    for number, piece in enumerate(stream.split(8)):
        with sk.use_backend("reference"):
            expected = twin.train(number != 9)(piece), twin.predictive_cells(), twin.state_dict()
        with sk.use_backend("reference" if number == 5 else "cpp"):  # the index must notice
            found = memory.train(number != 9)(piece), memory.predictive_cells(), memory.state_dict()
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert memory.num_segments >= min(segments, 41)


def test_a_saved_memory_goes_on_in_the_middle_of_a_sequence(tmp_path):
    memory, other = (TemporalMemory(104, 4, segments=50, **SMALL) for _ in range(2))
    for _ in range(12):
        present(memory, "ABC"), present(other, "DEF")
    present(memory, "AB"), present(other, "DE")
    sk.save(memory, tmp_path / "memory.safetensors")
    sk.load(other, tmp_path / "memory.safetensors").half()
    assert other(symbols("CA")).tolist() == memory(symbols("CA")).tolist() == [0, 1]
    torch.testing.assert_close(other.state_dict(), memory.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "value"),
    [("presynaptic", -1), ("presynaptic", 417), ("owner", 416), ("counters", 51), ("counters", -1)],
)
def test_a_damaged_state_is_refused(name, value):
    memory = TemporalMemory(104, 4, segments=50, **SMALL)
    present(memory, "AB")
    state = copy.deepcopy(memory.state_dict())
    with pytest.raises(RuntimeError, match=f"{name} must"):
        memory.load_state_dict(state | {name: torch.full_like(state[name], value)})
    torch.testing.assert_close(memory.state_dict(), state)
    getattr(memory, name).fill_(value)
    with pytest.raises((IndexError, ValueError), match=r"does not exist|damaged"):
        present(memory, "AB")


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="activation_threshold must be between 1 and 20"):
        TemporalMemory(activation_threshold=21)
    with pytest.raises(ValueError, match=r"input must be \(104,\) or \(steps, 104\)"):
        TemporalMemory(104, segments=4)(torch.tensor([3, 5, 8]))


def test_a_run_forgets_less_than_finetuning_and_resumes(tmp_path):
    settings = {"columns": "512", "cells": "8", "active": "20", "segments": "5000"}
    request = Request("temporal-memory", tasks=3, settings=settings)
    result = Run(request, tmp_path / "whole").finish()
    assert result["accuracy"] > 0.95
    assert result["anomaly"] < 0.05 < 0.9 < result["anomaly_when_swapped"]
    tuned = Request("finetune", "sequences", 3, settings={"hidden": "64,64", "epochs": "60", "lr": "0.01"})
    baseline = Run(tuned, tmp_path / "finetune").finish()
    assert result["forgetting"] + 0.1 < baseline["forgetting"]

    def kill():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Run(request, tmp_path / "broken").finish(kill)
    Run(request, tmp_path / "broken", resume=True).finish()
    models = [read(tmp_path / each / "model.safetensors").tensors for each in ("whole", "broken")]
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_a_cast_of_every_tensor_changes_nothing():
    memory = TemporalMemory(64, 4, segments=32)
    before = {name: each.clone() for name, each in memory.state_dict().items()}
    torch.testing.assert_close(memory.type(torch.float16).state_dict(), before, rtol=0, atol=0)
