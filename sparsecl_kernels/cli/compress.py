"""`sparsecl compress`."""

import copy
import json
import re
import shutil
import statistics
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import torch
from typer import Argument, Option

from ..runtime.units import format_bytes, format_number, format_seconds
from .options import usable_device

if TYPE_CHECKING:
    from .pretrained import Corpus

CALIBRATION_BATCHES = 20
_PROGRESS = "unfinished"  # a folder in --out


def compress(
    name: Annotated[str, Argument(metavar="MODEL", help="A Hugging Face name or folder.")],
    data: Annotated[
        Path,
        Option(exists=True, help="Texts (plain, .csv, .tsv or .jsonl), or a folder of images. No labels."),
    ],
    out: Annotated[Path, Option(file_okay=False, help="A new folder, or that of an unfinished run.")],
    density: Annotated[float, Option(min=0, max=1, help="The share of the body's weights to keep.")] = 0.1,
    minutes: Annotated[float, Option(min=0, help="The most time to distil for.")] = 10,
    steps: Annotated[int | None, Option(min=0, help="The most steps to distil for.")] = None,
    structure: Annotated[str | None, Option(help="2:4, or a block such as 1x4.")] = None,
    column: Annotated[list[str] | None, Option(help="The column of text. Give two for pairs.")] = None,
    length: Annotated[int, Option(min=2, help="Texts are cut to this many tokens.")] = 256,
    int8: Annotated[bool, Option(help="Quantise the result, which can then no longer be trained.")] = True,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu",
    seed: Annotated[int, Option(help="Picks the held-out examples, and orders the rest.")] = 0,
) -> None:
    """Prune, distil and quantise a pretrained model, from unlabelled data."""
    from ..compress import distill_, fuse, quantize_, sparsify_
    from ..experiments.run.ranks import joined
    from ..io import load, save
    from .pretrained import load_corpus, load_model
    from .terminal import console

    if not density > 0:
        raise ValueError(f"--density must be above 0; got {density}")
    if len(column or ()) > 2:
        raise ValueError(f"--column must be given once, or twice for pairs; got {column}")
    pattern, where = _parsed_structure(structure, density), usable_device(device)
    progress = out / _PROGRESS
    if not progress.exists() and out.exists() and any(out.iterdir()):
        raise ValueError(
            f"--out must be a new or empty folder, or that of an unfinished run; {out} holds files"
        )
    with joined() as ranks:
        say = console().print if ranks.leads else lambda _: None
        dense = load_model(name).to(ranks.device(where))
        corpus = load_corpus(dense, data, column or (), length, seed)
        settings = {"MODEL": name, "--data": corpus.digest, "--density": density, "--structure": structure}
        if ranks.leads:
            _claim(progress, settings | {"--length": length, "--seed": seed})
        model, calibration = copy.deepcopy(dense), corpus.training[:CALIBRATION_BATCHES]
        pruned = progress / "pruned.safetensors"
        torch.manual_seed(seed)
        if ranks.from_leader(pruned.exists()):
            say(f"Resuming the run in {out}.")
        else:
            say(f"Pruning to density {density:g}.")
            if ranks.leads:
                sparsify_(model, density, data=calibration, structure=pattern, scope="global")
                save(model, pruned)
        ranks.gather(None)
        load(model, pruned)

        torch.manual_seed(seed)
        if minutes and steps != 0:
            say(f"Distilling for at most {minutes:g} minutes" + (f" or {steps:,} steps." if steps else "."))
            checkpoint = progress / "distilling.pt"
            distill_(model, dense, corpus.training, steps=steps, seconds=60 * minutes, checkpoint=checkpoint)
        if not ranks.leads:
            return
    if int8:
        quantize_(model, calibration)
    model.save_pretrained(out)
    corpus.processor.save_pretrained(out)
    shutil.rmtree(progress)
    say(f"Saved in {out}.")
    say(_report(fuse(model) if int8 else model, dense, corpus, out))


def _parsed_structure(text: str | None, density: float) -> Any:
    from ..compress.structures import checked_structure

    if block := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text or ""):
        return int(block[1]), int(block[2])
    if text not in (None, "2:4"):
        raise ValueError(f"--structure must be 2:4, or a block such as 1x4; got {text!r}")
    return checked_structure(text, density)


def _claim(progress: Path, settings: dict[str, Any]) -> None:
    """Notes what a run was asked for, or checks that an unfinished one was asked for the same."""
    record = progress / "settings.json"
    if (progress / "pruned.safetensors").exists():
        before = json.loads(record.read_text("utf-8"))
        if changed := [key for key in settings if settings[key] != before.get(key)]:
            raise ValueError(
                f"{progress.parent} holds an unfinished run with another {' and '.join(changed)}; "
                "repeat its command to resume it, or choose another --out"
            )
    else:
        progress.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(settings), "utf-8")


def _report(model: Any, dense: Any, corpus: "Corpus", out: Path) -> str:
    from ..benchmarks.environment import summarise_hardware
    from ..compress import compare
    from ..compress.batches import Batch
    from ..runtime.timer import time_contenders

    comparison = compare(model, dense, corpus.held_out)
    batch = Batch.of(corpus.held_out[0], dense.device)
    with torch.no_grad():
        rounds = time_contenders(
            {"ours": partial(batch.through, model), "dense": partial(batch.through, dense)}, dense.device
        )
    seconds, dense_seconds = (statistics.median(each) for each in rounds.values())
    shape = "x".join(map(str, batch.kwargs[dense.main_input_name].shape))
    size = sum(file.stat().st_size for file in out.glob("*.safetensors"))
    dense_size = sum(parameter.nbytes for parameter in dense.parameters())
    return (
        f"Held out: {comparison}\n"
        f"Speed:    {format_seconds(seconds)} a batch of {shape}, {format_number(dense_seconds / seconds)}x "
        f"dense float32 ({format_seconds(dense_seconds)})\n"
        f"          on {summarise_hardware(dense.device)}\n"
        f"Size:     {format_bytes(size)}, against {format_bytes(dense_size)}"
    )
