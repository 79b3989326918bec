# Checked with actionlint. It has not run on GitHub.
name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  conda-forge:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: linux, runner: ubuntu-24.04 }
          - { system: linux, runner: ubuntu-24.04-arm }
          - { system: windows, runner: ubuntu-24.04 }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: tools/build_wheel.sh ${{ matrix.system }} 3.11 3.12 3.13 3.14
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.system }}-${{ runner.arch }}
          path: dist/*.whl

  macos:
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
    runs-on: macos-15
    env:
      MACOSX_DEPLOYMENT_TARGET: "12.0"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip wheel --no-deps --wheel-dir dist . -Csetup-args=-Dc_link_args=-Wl,-x
        env:
          ARCHFLAGS: -arch arm64
      - run: python tools/check_wheel.py dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: macos-${{ matrix.python }}
          path: dist/*.whl

  test:
    needs: [conda-forge, macos]
    if: ${{ !cancelled() }}
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2022]
        python: ["3.11", "3.12", "3.13", "3.14"]
    runs-on: ${{ matrix.runner }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: python -m pip install --upgrade pip
      - run: python -m pip install --no-index --no-deps --find-links dist cysinga
      - run: python -m pip install --group test cysinga
      - run: cysinga train
      - run: pytest
