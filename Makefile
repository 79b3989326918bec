# Every target makes the environment that it needs, in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/python -m pip install --quiet
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint docs bench env clean

demo: env
	cysinga train

test: .venv/has-test
	pytest

lint: .venv/has-lint
	ruff check .
	ruff format --check .
	cython-lint $$(find cysinga -name '*.pyx' -o -name '*.pxd')
	mypy

docs: .venv/has-docs
	sphinx-build -q -W docs docs/_build

bench: .venv/has-bench
	python benchmarks/training.py
	python benchmarks/tensors.py

env: .venv/has-cysinga

# An editable install: importing cysinga rebuilds whatever has changed.
.venv/has-cysinga: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	$(PIP) --group build
	$(PIP) --no-build-isolation --editable . -Csetup-args=-Dwide_variant=true
	touch $@

.venv/has-%: .venv/has-cysinga
	$(PIP) --group $*
	touch $@

clean:
	rm -rf .venv build dist docs/_build
