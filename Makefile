# The front door to CMake, the tests and the linters. CONTRIBUTING.md describes each target.

ISOBIT_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/isobit
JOBS ?= $(shell nproc)
VENV := $(ISOBIT_CACHE)/venv
PYTHON := "$(VENV)/bin/python"
C_FOLDERS := include src cli tools tests examples/c
C_FILES = $(shell find $(C_FOLDERS) -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' -o -name '*.inc')

.PHONY: all configure demo test lint format sanitize races fuzz test-arm bench gpu-check wheel test-wheel \
    test-harness venv clean
# Targets share one build folder and one package manager. Each runs $(JOBS) jobs of its own.
.NOTPARALLEL:

all: configure
	cmake --build build -j $(JOBS)

configure:
	@scripts/packages.sh build $(PACKAGES)
	@cmake -B build -G Ninja --log-level=WARNING $(CMAKE_FLAGS)

demo: all
	@examples/demo/run.sh build/isobit

test: PACKAGES += test
test: all venv
	cmake --build build -j $(JOBS) --target tests
	ctest --test-dir build -j $(JOBS) --output-on-failure --no-tests=error
	$(PYTHON) -m pytest $(PYTEST_FLAGS)

lint: PACKAGES += test lint
lint: configure venv
	@clang-format --dry-run --Werror $(C_FILES)
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m ruff check .
	$(PYTHON) -m mypy
	$(PYTHON) scripts/includes.py
	$(PYTHON) scripts/api.py | diff -u docs/api.md -
	$(PYTHON) bench/chart.py | diff -q docs/benchmarks.svg -
	shellcheck .ci/run $(shell find scripts examples tests -name '*.sh')
	find $(C_FOLDERS) -name '*.c' | xargs -P $(JOBS) -n 1 clang-tidy -p build --quiet

format: PACKAGES += lint
format: configure venv
	@clang-format -i $(C_FILES)
	$(PYTHON) -m ruff format .
	$(PYTHON) scripts/api.py >docs/api.md
	$(PYTHON) bench/chart.py >docs/benchmarks.svg

sanitize: venv
	@scripts/packages.sh build test
	@cmake -B build/sanitize -G Ninja --log-level=WARNING -DISOBIT_SANITIZE=address,undefined \
	    -DISOBIT_CUDA=OFF -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-O1 \
	    -DISOBIT_LEFT_OUT='avxvnni;avx512$(if $(shell grep -sm1 avx512_vnni /proc/cpuinfo),,;vnni)'
	cmake --build build/sanitize -j $(JOBS) --target all tests
	ISOBIT_TEST_THIN=1 ctest --test-dir build/sanitize -j $(JOBS) --output-on-failure --no-tests=error
	ISOBIT_TEST_THIN=1 ISOBIT=build/sanitize/isobit $(PYTHON) -m pytest -p no:cacheprovider -m 'not slow' $(PYTEST_FLAGS)

races: venv
	@scripts/packages.sh build test
	@cmake -B build/races -G Ninja --log-level=WARNING -DISOBIT_SANITIZE=thread -DISOBIT_CUDA=OFF -DISOBIT_MPI=OFF \
	    -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-O1 -DISOBIT_LEFT_OUT='avxvnni;avx512;vnni'
	cmake --build build/races -j $(JOBS) --target command test_engine test_helper test_ops
	TSAN_OPTIONS=halt_on_error=1 PYTHON=$(PYTHON) tests/races.sh build/races

FUZZ_FLAGS ?= -seed=1 -runs=3000
fuzz:
	@scripts/packages.sh build test
	@cmake -B build/fuzz -G Ninja --log-level=WARNING -DISOBIT_SANITIZE=address,undefined,fuzzer-no-link \
	    -DCMAKE_C_COMPILER=clang -DISOBIT_VECTOR_KERNELS=OFF -DISOBIT_CUDA=OFF -DISOBIT_MPI=OFF \
	    -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-O1
	cmake --build build/fuzz -j $(JOBS) --target fuzzers
	tests/fuzz/run.sh build/fuzz "$(FUZZ_FLAGS)" $(FUZZ_TARGETS)

test-arm:
	@scripts/packages.sh build arm
	JOBS=$(JOBS) scripts/arm.sh "$(ISOBIT_CACHE)/arm64"

bench: PACKAGES += bench
bench: all venv
	cmake --build build -j $(JOBS) --target probe
	$(PYTHON) bench/speed.py --cache "$(ISOBIT_CACHE)" $(BENCH_FLAGS)

# The project's own environment has PyTorch for the CPU, so this takes the python3 on PATH.
gpu-check: PACKAGES += test
gpu-check: all
	cmake --build build -j $(JOBS) --target tests
	python3 bench/gpu.py $(BENCH_FLAGS)

wheel:
	@scripts/packages.sh build python
	scripts/wheel.sh dist

test-wheel: PACKAGES += python
test-wheel: all
	tests/wheel.sh

# The harness has an environment of its own, because its packages slow down every import of transformers.
test-harness: all venv
	python3 -m venv "$(ISOBIT_CACHE)/harness"
	"$(ISOBIT_CACHE)/harness/bin/pip" install --quiet 'lm_eval[api]==0.4.13' transformers==5.17.0
	LM_EVAL="$(ISOBIT_CACHE)/harness/bin/lm_eval" $(PYTHON) -m pytest tests/python/test_harness.py

venv:
	@scripts/venv.sh "$(VENV)"

clean:
	rm -rf build build-wheel
