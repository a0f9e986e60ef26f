"""Checks of the options that several commands share, made before any work starts."""

import os
from pathlib import Path

import torch


def usable_device(name: str) -> torch.device:
    names = ["cpu"]
    if torch.cuda.is_available():
        names += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in names:
        raise ValueError(f"--device must be one of this machine's ({', '.join(names)}); got {name!r}")
    return torch.device(name)


def prepare_output(option: str, path: Path | None) -> None:
    if path is not None:
        if path.is_dir():
            raise ValueError(f"{option} must name a file; {path} is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError(f"{option} must name a file that can be written; got {path}")


def prepare_plot(path: Path | None, option: str = "--plot") -> None:
    if path is not None and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"{option} must end in .png, .svg or .pdf; got {path}")
    prepare_output(option, path)
