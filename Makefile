# Every target makes the environment that it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
BENCH := env LD_PRELOAD=$(CURDIR)/build/mkl.so $(BIN)/python
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-cuda lint docs bench wheel wheels check-wheel env clean
.PHONY: test-asan test-tsan test-oldest test-windows test-without-avx test-aarch64

demo: env
	$(BIN)/cysinga train

test: .venv/has-test-torch
	$(BIN)/pytest $(TESTS)

# On a GPU if there is one. Otherwise NVRTC compiles the kernels, and an emulator runs them.
test-cuda: .venv/has-test-cuda
	$(BIN)/pytest tests/backends/cuda

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $$(find cysinga -name '*.pyx' -o -name '*.pxd')
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 cysinga/_utils/system/windows.py

docs: .venv/has-docs
	$(BIN)/sphinx-build -q -W docs docs/_build

bench: .venv/has-bench build/mkl.so
	$(BENCH) benchmarks/published.py
	$(BENCH) benchmarks/torch_compile.py --inductor
	$(BENCH) benchmarks/products.py
	$(BENCH) benchmarks/training.py
	$(BENCH) benchmarks/training.py --others
	$(BENCH) benchmarks/tables.py
	$(BENCH) benchmarks/sprintnet.py
	$(BENCH) benchmarks/tensors.py
	$(BENCH) benchmarks/operations.py
	$(BENCH) benchmarks/examples.py
	$(BIN)/mpiexec -n 2 $(BENCH) benchmarks/ranks.py
	$(BENCH) benchmarks/onnx_models.py
	$(BENCH) benchmarks/pretrained.py generate
	$(BENCH) benchmarks/pretrained.py int8

build/mkl.so: benchmarks/mkl.c
	mkdir -p build
	$(CC) -shared -fPIC $< -o $@

# These need micromamba, for compilers and Pythons.
wheel:
	tools/build_wheel.sh linux $$($(PYTHON) -c 'import sys; print(*sys.version_info[:2], sep=".")')

wheels:
	tools/build_wheel.sh linux 3.11 3.12 3.13 3.14
	tools/build_wheel.sh windows 3.12

# An editable install can hide a file that the wheel lacks, so train from a real one.
# It reuses what has been compiled, but for the variant that only the tests run.
check-wheel: env
	rm -rf build/wheel
	$(BIN)/python -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir build/wheel . \
		-Cbuild-dir=build/editable -Csetup-args=-Dwide_variant=false
	$(BIN)/meson configure build/editable -Dwide_variant=true
	$(BIN)/ninja --quiet -C build/editable
	$(BIN)/python tools/check_wheel.py build/wheel/*.whl
	$(PYTHON) -m venv build/wheel/venv
	build/wheel/venv/bin/pip install --quiet build/wheel/*.whl
	cd build/wheel && venv/bin/cysinga train

# Bounds checks, AddressSanitizer and UBSan. Python itself is not instrumented, so the runtime is
# preloaded, with libstdc++ for the packages that throw.
test-asan: .venv/has-test
	$(PYTHON) -m venv build/asan/venv
	$(BIN)/pip --python build/asan/venv install --quiet --group test-torch
	$(BIN)/python -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir build/asan . \
		-Cbuild-dir=build/asan/objects -Csetup-args=-Db_sanitize=address,undefined \
		-Csetup-args=-Dbounds_checks=true -Csetup-args=-Doptimization=1 -Csetup-args=-Dc_args=-g1
	build/asan/venv/bin/pip uninstall --quiet --yes cysinga
	build/asan/venv/bin/pip install --quiet build/asan/*.whl
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1 \
		build/asan/venv/bin/pytest --capture=sys $(TESTS)

# Older runtimes of ThreadSanitizer cannot start at every address that Linux may pick.
test-tsan:
	mkdir -p build
	$(CC) -O1 -g -fsanitize=thread -pthread -I. tests/backends/cpu/pool_stress.c cysinga/_backends/cpu/pool.c \
		cysinga/_backends/cpu/system_posix.c \
		-o build/pool_stress
	setarch --addr-no-randomize build/pool_stress

# The next four take the wheels that `make wheels` left in dist. This one is as in test-python3.14.
test-python%:
	build/wheels/python-$*/bin/python -m venv --clear build/$@
	build/wheels/python-$*/bin/pip --python build/$@ install --quiet --group test $(PINS) \
		dist/*cp$(subst .,,$*)-manylinux*.whl
	build/$@/bin/pytest $(TESTS)

test-oldest:
	$(MAKE) test-python3.11 PINS='--group oldest'

test-windows:
	tools/wine.sh $(TESTS)

test-without-avx:
	tools/emulate.sh without-avx $(TESTS)

test-aarch64: .venv/has-build
	tools/emulate.sh aarch64 $(TESTS)

env: .venv/has-cysinga

# An editable install: importing cysinga rebuilds whatever has changed.
.venv/has-cysinga: .venv/has-build
	$(PIP) --no-build-isolation --editable . -Cbuild-dir=build/editable \
		-Csetup-args=-Dwide_variant=true
	touch $@

.venv/has-pip: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	touch $@

.venv/has-build: .venv/has-pip
	$(PIP) --group build
	touch $@

# timm's models run without its torchvision, whose wheel does not suit PyTorch's CPU build.
.venv/has-test-torch: .venv/has-cysinga
	$(PIP) --group test-torch
	$(PIP) --no-deps timm
	touch $@

.venv/has-%: .venv/has-cysinga
	$(PIP) --group $*
	touch $@

clean:
	rm -rf .venv build dist docs/_build
