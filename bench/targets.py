"""Judges records of `sparsecl bench --json` by the project's own targets: python bench/targets.py RECORD...

The targets of the fixed cases are in targets.json, as the least speed-up over each baseline. They were set on
one machine with AVX-512, and on an H100.
"""

import json
import math
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

FIXED = json.loads(Path(__file__).with_name("targets.json").read_text("utf-8"))
OVER_PATTERNS = {"CSR": 2, "CSR in chunks": 2}
AT_BATCH_256 = {0.5: 1.3, 0.3: 2, 0.1: 4, 0.02: 12}
OVER_INT8 = {"DistilBERT": 2, "BERT-base": 1.7, "MiniLM": 1.7, "ViT-B": 1.7, "ResNet-50": 1.3}
SMALL_CALL = 100e-6
AVX2_SHARE = 0.75  # of each ratio, which is all that a CPU without AVX-512 owes


def fixed_margins(record):
    """Each target, and how many times faster the case ran than it had to. Below 1 is a miss."""
    targets = FIXED.get(record["device"].partition(":")[0], {})
    for result in record["results"]:
        name = f"{result['family']}: {result['label']}"
        for baseline, target in targets.get(name, {}).items():
            if baseline in result["speedups"]:
                yield f"{name}: {target}x {baseline}", result["speedups"][baseline]["median"] / target
    for baseline, target in OVER_PATTERNS.items():
        if baseline in record.get("pattern_means", ()):
            yield f"real patterns: {target}x {baseline}", record["pattern_means"][baseline] / target


def sweep_margins(record):
    tenths, large_cases, gains = [], [], []
    for result in record["results"]:
        on_cpu, words = record["device"] == "cpu", set(re.split(r"[\s,]+", result["label"]))
        reduced = on_cpu and ("avx2" in words or record["environment"]["instruction_set"] != "avx512")
        seconds, backward = result["seconds"], "backward" in words
        over = {
            name: each / seconds["ours"] / (AVX2_SHARE if reduced else 1) for name, each in seconds.items()
        }
        large = seconds[result["best"]] > SMALL_CALL
        if large:
            yield "where the best baseline takes over 100 us: 0.9x", over[result["best"]] / 0.9
            large_cases.append(over[result["best"]])
        for side, times in (
            ("smaller calls", not large and seconds),
            ("their host time", result.get("host_seconds")),
        ):
            if times:
                allowed = times[result["best"]] + (50e-6 if backward else 15e-6)
                yield f"{side}: at most 15 us more, or 50 with backward", allowed / times["ours"]
        if result.get("two_threads"):
            gains.append(result["two_threads"])
        if on_cpu and "compiled" not in words:
            yield from _op_margins(result, over, backward, large)
            tenths += [over["dense"]] if "sparse_tenth" in words else []
    if large_cases:
        yield "those cases: a geometric mean of 3x", statistics.geometric_mean(large_cases) / 3
    if gains:
        yield "two threads: 1.7x one in 9 of 10 cases", statistics.mean(gain >= 1.7 for gain in gains) / 0.9
    if tenths:
        yield (
            "sparse forward at density 0.1: a geometric mean of 3.5x dense",
            statistics.geometric_mean(tenths) / 3.5,
        )
    if record.get("import_seconds"):
        yield "the import, on top of torch's: 0.3 s", 0.3 / record["import_seconds"]


def _op_margins(result, over, backward, large):
    op, label = result["label"].split()[0], result["label"]
    dense = min(over.get(name, math.inf) for name in ("dense", "oneDNN"))
    if op == "sparse_tenth":
        yield "sparse forward at density 0.1: 2x dense", dense / 2
    elif op == "sparse_256" and backward:
        yield "sparse with backward: 5x dense", dense / 5
        if "SparseProp" in over:
            yield "sparse with backward: 3x SparseProp", over["SparseProp"] / 3
    elif op == "sparse_256":
        density = float(re.search(r"density ([\d.]+)", label)[1])
        yield f"sparse forward at batch 256, density {density}", dense / AT_BATCH_256[density]
        if result.get("first_call"):
            yield "the first call: 20 dense ones", 20 * result["seconds"]["dense"] / result["first_call"]
    elif op == "k_winners" and large and not backward and int(re.search(r"\d+x(\d+)", label)[1]) >= 64:
        yield "k_winners: 10x topk, or 0.7x ReLU", max(over["topk"] / 10, over["ReLU"] / 0.7)


def model_margins(record):
    for result in record["results"]:
        held = result["caps"].get("SPARSECL_ISA") == "avx2"
        for shape, speedup in result["speedups"].items():
            target = (
                1.5
                if held or (result["label"], shape) == ("DistilBERT", "1x16")
                else OVER_INT8.get(result["label"])
            )
            if target:
                yield f"{result['label']}{', AVX2' * held}, {shape}: {target}x dense int8", speedup / target


def judge(record):
    """The margins under each target."""
    margins = defaultdict(list)
    rules = sweep_margins if "seed" in record else fixed_margins if "device" in record else model_margins
    for target, margin in rules(record):
        margins[target].append(margin)
    return margins


if __name__ == "__main__":
    for path in sys.argv[1:]:
        for target, margins in judge(json.loads(Path(path).read_text("utf-8"))).items():
            met = f"{sum(each >= 1 for each in margins)} of {len(margins)}"
            print(f"{'met ' if min(margins) >= 1 else 'MISS'} {met:>10}  worst {min(margins):5.2f}  {target}")
