#!/usr/bin/env bash
# Build, test and time the GPU back end on a machine with a GPU, without the network.
#
# Usage: tools/check_gpu.sh [CIFAR_10_PATH]
#
# It needs meson, ninja, Cython, SciPy, safetensors, tqdm, Pillow, CuPy, pytest with hypothesis and
# xdist, and PyTorch for the timing. Each stage has a time limit, and they add up to under ten
# minutes. Logs go to $OUT. With CIFAR-10, it also trains AlexNet for five epochs.
set -uo pipefail
cifar=${1:+$(realpath "$1")}
cd "$(dirname "$0")/.."
build=$PWD/build/gpu
logs=${OUT:-$build/logs}
mkdir -p "$logs"
export PYTHONPATH=$build/site CYSINGA_KERNEL_CACHE=$build/cache REQUIRE_GPU=${REQUIRE_GPU-1}
failed=0

stage() {
    local name=$1 limit=$2 started=$SECONDS
    shift 2
    # An interrupt, unlike the usual signal, lets pytest report the failures that it has met so far.
    timeout --signal=INT --kill-after=4 "$limit" "$@" >"$logs/$name.log" 2>&1
    local status=$?
    echo "== $name: status $status after $((SECONDS - started)) s"
    tail -n "$((status ? 25 : 6))" "$logs/$name.log"
    failed=$((failed || status))
    return $status
}

stage build "${BUILD_SECONDS:-110}" bash -ec "
    meson setup --reconfigure '$build' -Db_ndebug=if-release \
        -Dpython.platlibdir='$build/site' -Dpython.purelibdir='$build/site'
    meson install --quiet -C '$build'" || exit 1

# One thread for each of the tests' twelve processes.
pytest=(env OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 CYSINGA_NUM_THREADS=1)
pytest+=(python3 -P -m pytest -q --tb=short -p no:cacheprovider)
stage tests 170 "${pytest[@]}" -n 12 tests/backends/cuda
stage benchmark 75 python3 benchmarks/gpu.py
if [[ -n $cifar ]]; then
    stage alexnet 60 python3 -P -m cysinga train alexnet --data "$cifar" --epochs 5 --device cuda \
        --out "$build/alexnet" --overwrite
fi
# The emulator's fences are exact, but CuPy's pool hides small overruns from this tool.
sanitize() {
    stage "$1" 80 compute-sanitizer --tool "$1" --target-processes all --report-api-errors no \
        --error-exitcode 1 "${pytest[@]}" -n 12 tests/backends/cuda -k "$2"
}
sanitize memcheck 'not (test_cases_on_gpu or test_whole_back_end or test_sharing)'
# This one is slow, and looks only at shared memory.
sanitize racecheck 'every_tile or narrow_groups or vectors or layers_on_gpu or sequences_on_gpu or updates'
exit $failed
