#!/usr/bin/env bash
# Test and time the GPU back end on a machine with a GPU, without the network.
#
# Usage: tools/check_gpu.sh STAGE...
#
#   tests       the GPU's whole suite. A warning that capture failed, say, counts as a failure
#   benchmark   AlexNet, ResNet-50 and GPT-2 beside PyTorch, on tensor cores
#   sanitize    overruns and races, under compute-sanitizer
#   highest     the same benchmark in float32
#   tiles       a new tiles.csv, for cysinga/_backends/cuda/kernels
#   learn       AlexNet at each precision, on the images that $DATA names
#
# The most valuable come first, and each ends within eight minutes. Logs go to $OUT.
# It first builds the project, with meson, ninja and Cython, unless $SITE is where one is installed.
# It needs our dependencies, CuPy, pytest with hypothesis and xdist, and for the benchmark PyTorch.
set -uo pipefail
(($#)) || exec sed -n '2,/^set/s/^# \?//p' "$0"
data=${DATA:+$(realpath "$DATA")}
cd "$(dirname "$0")/.."
build=$PWD/build/gpu
logs=${OUT:-$build/logs}
mkdir -p "$logs"
export PYTHONPATH=${SITE:-$build/site} PYTHONUNBUFFERED=1 REQUIRE_GPU=1
export CYSINGA_KERNEL_CACHE=${CYSINGA_KERNEL_CACHE:-$build/cache}
failed=0

run() {
    local name=$1 limit=$2 started=$SECONDS
    shift 2
    # An interrupt, unlike the usual signal, lets pytest report the failures that it has met so far.
    timeout --signal=INT --kill-after=4 "$limit" "$@" >"$logs/$name" 2>&1
    local status=$?
    echo "== $name: status $status after $((SECONDS - started)) s"
    tail -n 60 "$logs/$name"
    failed=$((failed || status))
    return $status
}

[[ -n ${SITE:-} ]] || run build.log 110 bash -ec "
    meson setup --reconfigure '$build' -Db_ndebug=if-release \
        -Dpython.platlibdir='$build/site' -Dpython.purelibdir='$build/site'
    meson install --quiet -C '$build'" || exit 1

pytest=(env OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 CYSINGA_NUM_THREADS=1)
pytest+=(python3 -P -m pytest -q --tb=short -p no:cacheprovider tests/backends/cuda)
pytest+=(-W 'error:cuda:RuntimeWarning')

# The emulator's fences are exact, but CuPy's pool hides small overruns from this tool.
sanitize() {
    run "$1.log" 170 compute-sanitizer --tool "$1" --target-processes all --report-api-errors no \
        --error-exitcode 1 "${pytest[@]}" -n 6 -k "$2"
}

learn() {
    for mode in --precision={highest,high} --mixed-precision={bfloat16,float16}; do
        python3 -P -m cysinga train alexnet --data "$1" --epochs 20 --device cuda "$mode" \
            --out "$2" --overwrite || return
    done
}
export -f learn

for stage; do
    case $stage in
    tests) run tests.log 360 "${pytest[@]}" -n 12 ;;
    benchmark) run benchmark.log 360 python3 benchmarks/gpu.py --modes high bfloat16 ;;
    highest) run highest.log 360 python3 benchmarks/gpu.py --modes highest ;;
    sanitize)
        shared='every_tile or narrow_groups or test_attention or bits_of_eager or large_sums'
        sanitize memcheck "$shared or padded or test_linear or large_elementwise or optimizer"
        sanitize racecheck "$shared"
        ;;
    tiles) run tiles.csv 360 python3 benchmarks/gpu_tiles.py ;;
    learn) run learn.log 360 bash -c 'learn "$@"' - "${data:?names no images}" "$build/alexnet" ;;
    *) echo "there is no stage $stage" && failed=1 ;;
    esac
done
exit $failed
