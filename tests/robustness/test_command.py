"""The command under mistakes that show only late, failed downloads, and names that look like markup."""

import hashlib
import socket
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import matplotlib
import pytest
import torch
from torch import nn

import sparsecl_kernels as sk
from sparsecl_kernels.experiments import public_data
from sparsecl_kernels.profiling import profile as profiling

from ..cli.conftest import sparsecl  # noqa: F401
from ..experiments.files import IDX_NAMES, write_idx

NAME = r"[b]é_$x_^$:cat:[red]"
RUN = "run", "finetune", "--tasks=2", "--set=hidden=8", "--set=epochs=1"


@pytest.fixture
def command(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_idx(tmp_path / NAME, train=16, test=8)
    return request.getfixturevalue("sparsecl")


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        (f"--set=hidden={2**60}", "more memory than there is"),
        (f"--set=hidden={2**70}", "more memory than there is"),
        (f"--out={NAME}/{IDX_NAMES[0]}.gz/run", f"{NAME}/{IDX_NAMES[0]}.gz"),
        (f"--data={NAME}/{IDX_NAMES[0]}.gz", f"{NAME}/{IDX_NAMES[0]}.gz is not a folder"),
    ],
)
def test_a_mistake_is_one_line(command, option, cause):
    status, _, message = command(*RUN, f"--data={NAME}", option)
    assert (status, len(message.splitlines())) == (1, 1)
    assert cause in message


def test_a_path_is_printed_as_typed_and_a_damaged_run_is_named(command, tmp_path):
    out = tmp_path / f"{NAME} {'long ' * 30}run"
    options = *RUN, f"--data={NAME}", f"--out={out}", "--resume"
    assert f"Wrote {out / 'result.json'}\n" in command(*options[:-1]).out
    for name in "state-00001.safetensors", "tasks/00000.safetensors", "run.json":
        (out / name).write_bytes((out / name).read_bytes()[:-9])
        assert f"{out / name} is damaged" in command(*options).err


def test_a_patterns_name_is_drawn_as_typed(command, tmp_path):
    (tmp_path / f"_{NAME}.smtx").write_text("3, 5, 4\n0 3 3 4\n0 2 4 1\n")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        shown = command("bench", f"--smtx=_{NAME}.smtx", "--seconds=0", "--plot=plot.svg").out
    assert f"_{NAME}" in shown
    assert f"_{NAME}</text>" in (tmp_path / "plot.svg").read_text(encoding="utf-8")


def test_a_layers_name_is_printed_as_typed(monkeypatch):
    monkeypatch.setattr(profiling, "_SECONDS_A_LAYER", 0)
    (model := nn.Sequential()).add_module(NAME + "{0}", nn.Linear(4, 4))
    assert f"\n{NAME}{{0}} " in str(sk.profile(model, torch.ones(4)))


@pytest.fixture
def origin(tmp_path, monkeypatch):
    """MNIST's downloads come from this folder, through a server on the loopback interface."""
    pooch, folder = pytest.importorskip("pooch"), write_idx(tmp_path / "origin", train=16, test=8)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
    checksums = {path.name: hashlib.md5(path.read_bytes()).hexdigest() for path in sorted(folder.iterdir())}
    source = replace(
        public_data.SOURCES["mnist"], url=f"http://127.0.0.1:{server.server_port}/", checksums=checksums
    )
    monkeypatch.setitem(public_data.SOURCES, "mnist", source)
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield folder
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("fault", ["missing", "cut short", "no answer"])
def test_a_failed_download_names_the_file_and_data_and_spoils_no_later_one(
    command, origin, fault, monkeypatch
):
    first = min(origin.iterdir())
    contents = first.read_bytes()
    with socket.socket() as deaf, monkeypatch.context() as patch:
        deaf.bind(("127.0.0.1", 0))
        if fault == "no answer":
            url = f"http://127.0.0.1:{deaf.getsockname()[1]}/"
            patch.setitem(public_data.SOURCES, "mnist", replace(public_data.SOURCES["mnist"], url=url))
        first.unlink() if fault == "missing" else first.write_bytes(contents[:-9])
        status, _, message = command(*RUN, "--scenario=split-mnist")
    assert status == 1
    assert all(part in message.splitlines()[-1] for part in (first.name, "--data"))
    first.write_bytes(contents)
    assert len(public_data.load_public("mnist", None).train) == 16
