"""A kill, Ctrl-C or a full disk, at any moment, loses nothing that was finished."""

import dataclasses
import itertools
import json
import multiprocessing
import signal
import sys
from functools import partial

import pytest
import torch
from torch import nn

import sparsecl_kernels as sk
from sparsecl_kernels.cli import main
from sparsecl_kernels.experiments.learners import METHODS, learner_class
from sparsecl_kernels.experiments.learners.bases.sequential import SequentialLearner
from sparsecl_kernels.experiments.run.runner import Request, Run
from sparsecl_kernels.io.file_format import read

from ..experiments.files import arrays, write_npz
from ..experiments.test_runner import RUNS
from .capped import full_disk

TINY = {"hidden": "24,16", "recruits": "6,4", "epochs": "1", "batch": "16", "percent_on": "0.25"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_npz(tmp_path_factory.mktemp("data") / "toy.npz", *arrays(6, 60, 24))


def tiny(method):
    fields = {field.name for field in dataclasses.fields(learner_class(method).Settings)}
    return {name: text for name, text in TINY.items() if name in fields}


def request_for(method, data, tasks=2, scenario="split"):
    return Request(method, scenario, tasks, data, settings=tiny(method))


def outcome(out):
    tensors = read(out / "model.safetensors").tensors
    accuracies = json.loads((out / "result.json").read_text())["accuracy_matrix"]
    return accuracies, {key: each.tolist() for key, each in tensors.items()}


# A CUDA build of torch refuses autograd in a fork of a process that has used it, even with no GPU. So the
# children come from a server that has only imported, and each job must pickle.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__, "torch._dynamo"])


def in_a_process(work, *args):
    """The exit status of `work(*args)`, which is negative for a signal."""
    process = CONTEXT.Process(target=work, args=args, daemon=True)
    process.start()
    process.join(120)
    return process.exitcode


def watched(work, number, count, events, log):
    seen = itertools.count(1)

    def watch(event, _):
        if event in events and next(seen) == count:
            signal.raise_signal(number)

    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    if log:
        sys.stderr = log.open("w", buffering=1)
    sys.addaudithook(watch)
    work()


def struck(work, number, count, events=("os.rename", "os.remove", "os.rmdir"), log=None):
    """`work`, with the signal sent just before it changes the disk's listing for the `count`th time."""
    status = in_a_process(watched, work, number, count, events, log)
    assert status in (0, -number, 128 + number)
    return status


def finish(request, out):
    Run(request, out).finish()


def test_a_kill_during_save_leaves_the_old_file_or_the_new(tmp_path):
    old, new, path, found = nn.Linear(3, 3), nn.Linear(3, 3), tmp_path / "model", set()
    for count in itertools.count(1):
        sk.save(old, path)
        if not struck(partial(sk.save, new, path), signal.SIGKILL, count):
            break
        weight = sk.load(nn.Linear(3, 3), path).weight
        found.add([weight.equal(each.weight) for each in (old, new)].index(True))
    assert found == {0, 1}


def test_a_full_disk_during_save_names_the_file_and_keeps_the_old(tmp_path):
    sk.save(old := nn.Linear(3, 3), path := tmp_path / "model")
    with full_disk(1000), pytest.raises(OSError, match=r"cannot write .*model"):
        sk.save(nn.Linear(30, 30), path)
    assert list(tmp_path.iterdir()) == [path]
    assert sk.load(nn.Linear(3, 3), path).weight.equal(old.weight)


def test_a_run_that_is_killed_at_any_write_resumes(data, tmp_path):
    request, finished = request_for("finetune", data), []
    Run(request, tmp_path / "whole").finish()
    for count in itertools.count(1):
        out = tmp_path / str(count)
        if not struck(partial(finish, request, out), signal.SIGKILL, count, ["os.rename"]):
            break
        finished.append((resumed := Run(request, out, resume=True)).learned)
        resumed.finish()
        assert outcome(out) == outcome(tmp_path / "whole")
        assert not list(out.rglob(".saving-*"))
    assert finished == [0, 0, 0, 1, 1, 2, 2, 2]


def command(data, out, *more):
    settings = [f"--set={name}={text}" for name, text in tiny("finetune").items()]
    main(
        [
            "run",
            "finetune",
            "--scenario=split",
            "--tasks=2",
            f"--data={data}",
            f"--out={out}",
            *settings,
            *more,
        ]
    )


def test_ctrl_c_says_how_to_go_on(data, tmp_path, tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "stderr"
    assert struck(partial(command, data, tmp_path), signal.SIGINT, 4, ["os.rename"], log) == 130
    message = log.read_text()
    assert "--resume goes on" in message
    assert "Traceback" not in message
    assert Run(request_for("finetune", data), tmp_path, resume=True).learned == 1


def test_a_full_disk_stops_a_run_with_a_message(data, tmp_path, capsys):
    Run(request := request_for("finetune", data), tmp_path / "whole").finish()
    for room in 100, 2000:  # too little for the settings, then for the weights
        with full_disk(room), pytest.raises(SystemExit, match="1"):
            command(data, tmp_path / "full")
        assert f"cannot write {tmp_path / 'full'}" in capsys.readouterr().err
    Run(request, tmp_path / "full", resume=True).finish()
    assert outcome(tmp_path / "full") == outcome(tmp_path / "whole")


def test_resuming_where_there_is_no_run_is_refused(data, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        command(data, tmp_path / "mistyped", "--resume")
    assert "no run to resume" in capsys.readouterr().err
    assert not (tmp_path / "mistyped").exists()


def join_a_busy_run(request, out):
    with pytest.raises(ValueError, match="another run is writing"):
        Run(request, out, resume=True)


def test_two_runs_never_share_a_folder(data, tmp_path):
    first = Run(request_for("finetune", data), tmp_path)
    assert in_a_process(join_a_busy_run, first.request, tmp_path) == 0


# The other learners have tests of their own, under tests/experiments and tests/methods.
IN_TURN = [each for each in METHODS if issubclass(learner_class(each), SequentialLearner)]


@pytest.mark.parametrize(
    ("method", "scenario"),
    [(each, "permuted") for each in IN_TURN] + [(each, "split") for each in IN_TURN if each not in RUNS],
)
def test_a_method_that_is_stopped_after_each_task_ends_as_an_unbroken_one(method, scenario, data, tmp_path):
    def stop():
        raise KeyboardInterrupt

    Run(request := request_for(method, data, 3, scenario), tmp_path / "whole").finish()
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            Run(request, tmp_path / "broken", resume=True).finish(stop)
    Run(request, tmp_path / "broken", resume=True).finish()
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
