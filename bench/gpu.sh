#!/usr/bin/env bash
# Builds, tests and benchmarks on a GPU machine. It needs the dependencies installed, and no network.
#
#   bench/gpu.sh FOLDER [build] [test] [methods] [bench] [compile]
#
# Results go to FOLDER. Without parts it runs the first four, and goes on past one that fails. Tests and
# benchmarks run twice: as users get them, and on the "triton" back end, which adds the unproven kernels.
# `compile` builds every variant of every Triton kernel for sm_80 and sm_90, which needs many cores but no GPU.
set -uo pipefail

out=${1:?usage: bench/gpu.sh FOLDER [build] [test] [methods] [bench] [compile]}
out=$(mkdir -p "$out" && cd "$out" && pwd) || exit
shift
cd "$(dirname "$0")/.." || exit
export PYTHONUNBUFFERED=1
cores=$(nproc)
pytest=(python3 -m pytest -q -n "$((cores < 12 ? cores : 12))")
methods=tests/gpu/test_methods.py

on_both_back_ends() {
  local failed=0
  for backend in auto triton; do
    SPARSECL_BACKEND=$backend "$@" || failed=1
  done
  return $failed
}

run_build() {
  python3 -m pip install --quiet --no-build-isolation --no-deps --no-index --editable .
}

# Triton compiles a kernel when it is first launched, so a new cache ends as the list of those that ran.
run_test() {
  local failed=0
  TRITON_CACHE_DIR=$(mktemp -d) && export TRITON_CACHE_DIR
  "${pytest[@]}" -k "triton and not cuda" || failed=1
  on_both_back_ends "${pytest[@]}" -k cuda --ignore $methods || failed=1
  ((failed)) || find "$TRITON_CACHE_DIR" -name '_*.cubin' -exec basename {} .cubin \; | sort -u >"$out/proven.txt"
  rm -r "$TRITON_CACHE_DIR"
  return $failed
}

run_methods() {
  on_both_back_ends "${pytest[@]}" -m cuda $methods
}

bench_once() {
  python3 -m sparsecl_kernels.cli bench --device cuda --json "$out/gpu-$SPARSECL_BACKEND.json"
}

run_bench() {
  on_both_back_ends bench_once
}

run_compile() {
  for capability in 80 90; do
    seq 0 $((cores - 1)) |
      xargs -P "$cores" -I{} python3 -m tests.gpu.offline $capability --every-variant --part {} --parts "$cores" ||
      return
  done
}

status=0
for part in ${*:-build test methods bench}; do
  "run_$part" 2>&1 | tee "$out/$part.log" || status=1
done
exit $status
