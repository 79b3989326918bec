#!/usr/bin/env bash
# Build wheels into dist, on Linux, with conda-forge's compilers and no container.
#
# Usage: tools/build_wheel.sh linux|windows PYTHON_VERSION...
#
# Those for Linux are for this machine's processor and glibc 2.28 or later. It needs micromamba.
set -euo pipefail
(($# > 1)) || exec sed -n '2,/^set/s/^# \?//p' "$0"
cd "$(dirname "$0")/.."
system=$1 build=$PWD/build/wheels
shift
mkdir -p "$build" dist

environment() {
    [ -d "$build/$1" ] ||
        micromamba create --yes --quiet --override-channels -c conda-forge -p "$build/$1" "${@:2}"
}

compile() {
    python -m build --wheel --no-isolation --outdir "$work" \
        -Cbuild-dir="$work/objects" -Csetup-args=-Dc_link_args=-s "$@"
}

build_linux() {
    local machine subdir
    machine=$(uname -m) subdir=linux-${machine/x86_/}
    environment gcc "gcc_impl_$subdir=12" "sysroot_$subdir=2.28"
    # Its specs would have each module look for libraries in the compiler's own folder.
    rm -f "$build"/gcc/lib/gcc/*/*/specs
    local tools=$build/gcc/bin/$machine-conda-linux-gnu
    CC="$(command -v ccache || true) $tools-gcc" AR=$tools-ar compile
    auditwheel repair --plat "manylinux_2_28_$machine" --only-plat -w "$work/done" "$work"/*.whl
}

build_windows() {
    local tools=$build/mingw/bin/x86_64-w64-mingw32 python=$build/windows-python-$version
    environment mingw gcc_impl_win-64=14
    environment "windows-python-$version" --platform win-64 "python=$version" pip
    cat >"$work/cross.ini" <<END
[binaries]
c = '$tools-gcc'
ar = '$tools-ar'
strip = '$tools-strip'
[host_machine]
system = 'windows'
cpu_family = 'x86_64'
cpu = 'x86_64'
endian = 'little'
END
    # PEP 739's description of a Python, so that Meson need not run it.
    cat >"$work/build-details.json" <<END
{
  "schema_version": "1.0", "base_prefix": "$python", "platform": "win-amd64",
  "language": {"version": "$version"}, "implementation": {"name": "cpython"},
  "abi": {"flags": [], "extension_suffix": ".$tag-win_amd64.pyd", "stable_abi_suffix": ".pyd"},
  "libpython": {"dynamic": "python${version/./}.dll", "link_extensions": true},
  "c_api": {"headers": "include"}
}
END
    _PYTHON_HOST_PLATFORM=win-amd64 compile -Csetup-args=--cross-file="$work/cross.ini" \
        -Csetup-args=-Dpython.build_config="$work/build-details.json"
    # MinGW-w64's runtime is linked in, and its licence asks for its notices.
    local package
    package=$(sed -n 's/.*"extracted_package_dir": "\(.*\)".*/\1/p' \
        "$build"/mingw/conda-meta/*winpthreads*.json)
    wheel unpack -d "$work/unpacked" "$work"/*.whl
    cp -r "$package/info/licenses" "$(echo "$work"/unpacked/*/*.dist-info)/licenses/mingw-w64"
    wheel pack -d "$work/done" "$work"/unpacked/*
}

path=$PATH
for version; do
    work=$build/$system-$version tag=cp${version/./}
    rm -rf "$work/done" "$work/unpacked" "$work"/*.whl
    mkdir -p "$work/done"
    environment "python-$version" "python=$version" "pip>=25.1"
    PATH=$build/python-$version/bin:$path
    python -m pip install --quiet --root-user-action ignore --group build --group wheel
    "build_$system"
    python tools/check_wheel.py "$work"/done/*.whl
    wheel=$(basename "$work"/done/*.whl)
    rm -f dist/cysinga-*-"${wheel#cysinga-*-}" # of an older version
    mv "$work/done/$wheel" dist
done
