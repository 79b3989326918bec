#!/usr/bin/env bash
# Run the tests of the kernels on a processor that qemu-user emulates.
#
# Usage: tools/emulate.sh without-avx|aarch64 [PYTEST_ARGUMENT...]
#
# It needs Debian's qemu-user, and for aarch64 also gcc-aarch64-linux-gnu and mmdebstrap.
# QEMU_CPU names the Arm processor: neoverse-n1 by default, or cortex-a72 for one without dot products.
set -euo pipefail
cd "$(dirname "$0")/.."
processor=$1 build=$PWD/build/$1
shift
mkdir -p "$build"

prepare_without_avx() {
    python3 -m venv --clear "$build/venv"
    "$build/venv/bin/pip" install --quiet --no-index --no-deps --find-links dist cysinga
    "$build/venv/bin/pip" install --quiet cysinga pytest hypothesis
    # A choice of OpenBLAS's kernels for the real processor would not run on this one.
    python=(qemu-x86_64 -cpu Nehalem -U OPENBLAS_CORETYPE "$build/venv/bin/python")
}

prepare_aarch64() {
    local root=$build/root ccache
    ccache=$(command -v ccache) || true
    export QEMU_CPU=${QEMU_CPU:-neoverse-n1}
    [ -d "$root/usr/include" ] || mmdebstrap --quiet --variant=extract --architectures=arm64 \
        --include=python3,libpython3-dev,libstdc++6 bookworm "$root"
    python=("$build/python")
    # With -0 this script is sys.executable, so that child processes are emulated too.
    cat >"$build/python" <<END
#!/bin/sh
export PYTHONHOME='$root/usr' PYTHONPATH='$build/site'\${PYTHONPATH:+:\$PYTHONPATH}
exec qemu-aarch64 -0 '$build/python' -L '$root' '$root/usr/bin/python3' "\$@"
END
    chmod +x "$build/python"
    cat >"$build/cross.ini" <<END
[binaries]
c = [${ccache:+"'$ccache', "}'aarch64-linux-gnu-gcc']
ar = 'aarch64-linux-gnu-ar'
strip = 'aarch64-linux-gnu-strip'
python = '$build/python'
[built-in options]
c_args = ['-idirafter', '$root/usr/include']
python.platlibdir = '$build/site'
python.purelibdir = '$build/site'
python.bytecompile = '-1'
[host_machine]
system = 'linux'
cpu_family = 'aarch64'
cpu = 'aarch64'
endian = 'little'
END
    python3 -c '
import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], "pytest", "hypothesis", sep="\n")
' <pyproject.toml >"$build/wanted.txt"
    if ! cmp --quiet "$build/wanted.txt" "$build/site/installed.txt"; then
        rm -rf "$build/site"
        pip install --quiet --target "$build/site" --only-binary :all: --python-version 3.11 \
            --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 -r "$build/wanted.txt"
        cp "$build/wanted.txt" "$build/site/installed.txt"
    fi
    meson setup --reconfigure --cross-file "$build/cross.ini" "$build/objects" >/dev/null
    meson install --quiet -C "$build/objects"
}

"prepare_${processor//-/_}"
"${python[@]}" -P -c '
import platform
from cysinga._backends.cpu import runtime
print(platform.machine(), "runs", *runtime.runnable_variants())'
"${python[@]}" -P -m cysinga train --epochs 1 --out "$build/run" --overwrite
[ $# -gt 0 ] || set -- tests/ops tests/backends/cpu tests/model/test_quantize.py
# qemu 7.2 aborts when the child of a process with threads starts one.
"${python[@]}" -P -m pytest -k 'not forked_in_the_middle' "$@"
