#!/usr/bin/env bash
# Install the Windows wheel from dist under Wine, and run the demo and the tests.
#
# Usage: tools/wine.sh [PYTEST_ARGUMENT...]
#
# It needs Wine 10, and the Python that `tools/build_wheel.sh windows 3.12` leaves.
set -euo pipefail
cd "$(dirname "$0")/.."
build=$PWD/build/wine
# Wine's C runtime lacks functions that NumPy calls, so take Microsoft's, which comes with Python.
export WINEPREFIX=$build/prefix WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase=n,b;winedbg.exe=d'
export LC_ALL=C.UTF-8 RUST_BACKTRACE=0 # under Wine, Polars crashes while it prints one
export HF_HUB_DISABLE_SYMLINKS=1 # Wine only pretends to make links
mkdir -p "$build"

python=(wine "$build/venv/Scripts/python.exe")
[ -d "$build/venv" ] || wine build/wheels/windows-python-3.12/python.exe -m venv "$build/venv"
"${python[@]}" -m pip install --quiet 'pip>=25.1'
"${python[@]}" -m pip install --quiet --force-reinstall --no-deps dist/*cp312-win_amd64.whl
"${python[@]}" -m pip install --quiet --group test dist/*cp312-win_amd64.whl
wine "$build/venv/Scripts/cysinga.exe" train --out build/wine/run --overwrite
"${python[@]}" -P -m pytest "$@"
