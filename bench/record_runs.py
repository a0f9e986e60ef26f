"""Runs `sparsecl run` with each set of arguments, and adds its result to a record in bench/results.

python bench/record_runs.py continual "ewc" "si --set strength=10" --data DATA --out RUNS
"""

import argparse
import json
import multiprocessing
import re
import shlex
import time
from pathlib import Path

import torch._dynamo  # noqa: F401  (torch's optimisers load it at first use, inside the timed part)

from sparsecl_kernels.benchmarks.environment import describe_environment
from sparsecl_kernels.cli import main

RESULTS = Path(__file__).parent / "results"
_LEFT_OUT = "classes", "data_notes"  # long, or naming local paths
_MOST_TASKS = 20  # whose accuracies are kept one by one


def record(path, arguments, data, out):
    out = out / re.sub(r"[^\w.=,]+", "-", arguments.replace("--set ", ""))
    start = time.process_time()
    main_arguments = ["run", *shlex.split(arguments), "--data", str(data), "--out", str(out)]
    try:
        main(main_arguments)
    except SystemExit as stop:
        if stop.code:
            raise
    result = json.loads((out / "result.json").read_text())
    long = ("accuracy_matrix", "accuracy_when_learned") if result["tasks"] > _MOST_TASKS else ()
    result = {key: value for key, value in result.items() if key not in (*_LEFT_OUT, *long)}
    result["cpu_seconds"] = round(time.process_time() - start, 1)  # with reading the data
    kept = json.loads(path.read_text()) if path.exists() else {}
    kept |= {"environment": describe_environment(), arguments: result}
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in kept.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", help="the name of a file in bench/results, or a path")
    parser.add_argument("runs", nargs="+", help="the arguments of each run, in quotes")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="where the runs' folders go")
    options = parser.parse_args()
    for each in options.runs:
        job = (RESULTS / options.record).with_suffix(".json"), each, options.data, options.out
        # A process for each, so that the peak memory is its own.
        process = multiprocessing.get_context("fork").Process(target=record, args=job)
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"sparsecl run {each} failed")
