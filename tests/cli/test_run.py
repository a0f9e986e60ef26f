import json
import os
import socket
import subprocess
import sys

import pytest
import torch

from sparsecl_kernels.io.file_format import read

from ..experiments.files import arrays, write_idx, write_npz

SMALL = [f"--set={each}" for each in ("hidden=48", "steps=60", "batch=32", "lr=0.01")]


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ["--data", write_idx(tmp_path / "data" / "mnist").parent, "--tasks", 3, *SMALL, "--set=outputs=24"]


def test_a_run_writes_its_result_and_never_overwrites_another(sparsecl, options, tmp_path):
    outcome = sparsecl("run", "supsup", *options)
    out = tmp_path / "runs" / "supsup-1"
    result = json.loads((out / "result.json").read_text())
    assert outcome.status == 0
    assert f"{result['accuracy']:.2%}" in outcome.out
    assert "task 2/3" in outcome.err
    assert (result["method"], result["scenario"], result["tasks"]) == ("supsup", "permuted-mnist", 3)
    assert result["accuracy"] > 0.9
    assert 0 < result["train_seconds"] < result["seconds"]
    assert result["peak_bytes"] > result["stored_bytes"] == (out / "model.safetensors").stat().st_size
    assert (out / "accuracy.png").read_bytes().startswith(b"\x89PNG")

    assert "--resume" in sparsecl("run", "supsup", *options, "--out", out).err
    changed = sparsecl("run", "supsup", *options, "--resume", "--seed", 1, "--set", "steps=9").err
    assert "seed was 0 and is now 1; steps was 60 and is now 9" in changed
    write_idx(tmp_path / "data" / "mnist", classes=3)
    assert "data_checksum was" in sparsecl("run", "supsup", *options, "--resume").err
    assert json.loads((out / "result.json").read_text()) == result


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["soup"], "the method must be one of supsup"),
        (["supsup", "--scenario", "cifar"], "--scenario must be one of"),
        (["supsup", "--scenario", "split-mnist"], "--tasks must be between 1 and 2"),
        (["supsup", "--scenario", "split", "--data", "absent"], "absent does not exist"),
        (["supsup", "--data", "absent"], "absent is not a folder"),
        (["supsup", "--set", "speed=3"], "--set takes protocol,"),
        (["supsup", "--set", "steps"], "NAME=VALUE"),
        (["supsup", "--set", "steps=-1"], "steps=-1: Input should be greater than 0"),
        (["supsup", "--set", "lr=nan"], "lr=nan: Input should be a finite number"),
        (["supsup", "--set", "hidden=4,x"], "hidden=4,x: Input should be a valid integer"),
        (["supsup", "--set", "mode=best"], "mode=best: Input should be 'auto', "),
        (["supsup", "--set", "outputs=3"], "outputs must be at least 4"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing_behind(sparsecl, options, tmp_path, arguments, message):
    outcome = sparsecl("run", *options, *arguments)
    assert outcome.status == 1
    assert message in outcome.err
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(("method", "scenario"), [("edge-popup", "whole"), ("piggyback", "split")])
def test_own_data_need_no_further_flag(sparsecl, tmp_path, method, scenario):
    data = write_npz(tmp_path / "own.npz", *arrays())
    outcome = sparsecl("run", method, "--data", data, "--out", tmp_path / "run", *SMALL[:3])
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert (result["scenario"], result["classes"], result["accuracy"] > 0.9) == (scenario, list("0123"), True)
    assert "of 4 classes: 0, 1, 2, 3." in outcome.err


def test_ranks_share_the_tasks_and_reach_the_result_of_one(sparsecl, options, tmp_path):
    sparsecl("run", "supsup", *options, "--out", "one")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = [
        *launch,
        "-m",
        "--",
        "sparsecl_kernels.cli",
        "run",
        "supsup",
        *map(str, options),
        "--out",
        "two",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([sys.executable, "-m", *command], check=True, timeout=120, env=os.environ | loopback)
    one, two = (json.loads((tmp_path / name / "result.json").read_text()) for name in ("one", "two"))
    assert (two["ranks"], two["accuracy_matrix"]) == (2, one["accuracy_matrix"])
    models = [read(tmp_path / name / "model.safetensors").tensors for name in ("one", "two")]
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_the_suite_puts_both_sides_in_one_table(sparsecl, tmp_path):
    data = write_npz(tmp_path / "toy.npz", *arrays())
    options = "--scenario", "permuted", "--tasks", 2, "--data", data, "--out", tmp_path / "suite", *SMALL
    outcome = sparsecl("suite", "supsup", *options)
    sides = json.loads((tmp_path / "suite" / "suite.json").read_text())["supsup"]
    assert [sides[side]["plain"] for side in ("kernels", "plain")] == [False, True]
    assert sides["kernels"]["settings"] == sides["plain"]["settings"]
    assert sides["kernels"]["settings"]["mode"] == "auto"
    assert all(f"{side['accuracy']:.2%}" in outcome.out for side in sides.values())
    assert "already holds" in sparsecl("suite", "supsup", *options).err
