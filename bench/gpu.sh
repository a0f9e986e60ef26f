#!/usr/bin/env bash
# Builds, tests and benchmarks on a GPU machine. It needs the dependencies installed, and no network.
#
#   bench/gpu.sh FOLDER [build] [test] [bench] [compile]
#
# Results go to FOLDER. Without parts it runs the first three. `compile` builds every variant of every
# Triton kernel for sm_80 and sm_90, which needs many cores but no GPU.
set -euo pipefail

out=$(mkdir -p "${1:?usage: bench/gpu.sh FOLDER [build] [test] [bench] [compile]}" && cd "$1" && pwd)
shift
cd "$(dirname "$0")/.."
export PYTHONUNBUFFERED=1
cores=$(nproc)

run_build() {
  python3 -m pip install --quiet --no-build-isolation --no-deps --no-index --editable .
}

run_test() {
  python3 -m pytest -q -n "$((cores < 12 ? cores : 12))" -k "(triton or cuda) and not compilation"
}

run_bench() {
  python3 -m sparsecl_kernels.cli bench --device cuda --json "$out/gpu.json"
}

run_compile() {
  for capability in 80 90; do
    seq 0 $((cores - 1)) |
      xargs -P "$cores" -I{} python3 -m tests.gpu.offline $capability --every-variant --part {} --parts "$cores"
  done
}

for part in ${*:-build test bench}; do
  "run_$part" 2>&1 | tee "$out/$part.log"
done
