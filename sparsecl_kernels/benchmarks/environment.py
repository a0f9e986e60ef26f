"""The machine and the software that a measurement was made on."""

import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ..runtime.backend import chosen_backend
from ..runtime.extension import available_instruction_sets, instruction_set


def describe_environment() -> dict[str, Any]:
    triton = _version("triton")
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    try:
        in_use, available = instruction_set(), available_instruction_sets()
    except RuntimeError as error:  # just when this description is wanted most
        in_use, available = f"none: {error}", []
    return {
        "sparsecl_kernels": _version("sparsecl_kernels") or "not installed",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton,
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu_name(),
        "threads": torch.get_num_threads(),
        "instruction_set": in_use,
        "instruction_sets": available,
        "back_end": chosen_backend(),
        "back_ends": ["reference", *(["cpp"] if available else []), *(["triton"] if triton and gpus else [])],
        "gpus": gpus,
    }


def summarise_hardware(device: torch.device) -> str:
    """One line, for the head of a table or a plot."""
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = f"{_cpu_name()}, {instruction_set()}, {torch.get_num_threads()} threads"
    forced = "" if chosen_backend() == "auto" else f", {chosen_backend()} back end"
    return f"{hardware}, torch {torch.__version__}{forced}"


def _cpu_name() -> str:
    listing = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", listing.read_text() if listing.exists() else "")
    return found[1] if found else platform.machine()


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
