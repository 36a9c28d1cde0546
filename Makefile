PYTHON ?= python3
TORCH := torch==2.13.0

# A distribution's own Python refuses pip, so it gets a virtual environment that sees its packages.
MANAGED := $(shell $(PYTHON) -c "import os, sys, sysconfig; print(sys.prefix == sys.base_prefix \
	and os.path.exists(sysconfig.get_path('stdlib') + '/EXTERNALLY-MANAGED'))")
PY := $(if $(filter True,$(MANAGED)),.venv/bin/python,$(PYTHON))
PIP := $(PY) -m pip install --quiet --disable-pip-version-check --no-input
# One set of stamps for each environment.
STAMPS := build/stamps/$(shell $(PYTHON) -c "import sys, zlib; print(zlib.crc32(sys.prefix.encode()))")
CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

.PHONY: demo install test-tools test test-full stress test-installs sanitized-build lint format
.PHONY: bench sweep scaling paper gpu-check

demo: install
	$(PY) -m crosskern

install: $(STAMPS)/built

test-tools: install $(STAMPS)/extra-test build/libraries/installed

# Test processes share the cores, so their idle threads must not spin.
test test-full stress: export OMP_WAIT_POLICY = PASSIVE
PYTEST := -m pytest -p no:benchmark --numprocesses=logical --maxprocesses=4 --dist=loadgroup
SANITIZED_PYTEST := $(PY) -m tests.native $(PY) -P $(PYTEST) --capture=sys -k cpp \
	-o pythonpath=build/sanitized/lib --import-mode=append

# The random cases' first block runs here under the sanitizers, and the rest in `make stress`.
test: test-tools sanitized-build
	$(PY) $(PYTEST) $(ARGS)
	$(if $(ARGS),,$(SANITIZED_PYTEST) tests/test_stress.py)

test-full: test-tools stress
	$(PY) $(PYTEST) --slow --ignore=tests/test_stress.py --ignore=tests/test_other_processors.py

stress: test-tools sanitized-build
	$(SANITIZED_PYTEST) --all --ignore=tests/test_installs.py
	$(PY) $(PYTEST) --slow tests/test_stress.py tests/test_other_processors.py

test-installs: test-tools
	$(PY) -m pytest --all tests/test_installs.py $(ARGS)

sanitized-build: $(STAMPS)/tools
	CROSSKERN_CUDA=0 CROSSKERN_SANITIZE=address,undefined $(PY) setup.py --quiet build \
		--build-base build/sanitized --build-lib build/sanitized/lib

lint: install $(STAMPS)/extra-test $(STAMPS)/extra-lint
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(PY) -c "import clang_format; clang_format.clang_format()" --dry-run --Werror $(CXX_FILES)

format: $(STAMPS)/extra-lint
	$(PY) -m ruff format .
	$(PY) -c "import clang_format; clang_format.clang_format()" -i $(CXX_FILES)

# With glibc's default settings, page faults slow the rivals up to fourfold and flatter crosskern.
TIMED_PY := MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=17179869184 $(PY)

bench: test-tools
	$(TIMED_PY) -m pytest benchmarks $(ARGS)

sweep: test-tools
	$(TIMED_PY) -m benchmarks.sweep $(ARGS)

scaling: test-tools
	$(TIMED_PY) -m benchmarks.scaling $(ARGS)

paper: test-tools
	$(TIMED_PY) -m benchmarks.paper $(ARGS)

# Installs nothing, so it needs no network.
gpu-check: OUT ?= build/gpu-check
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --out "$(OUT)" $(ARGS)

$(STAMPS)/tools:
ifeq ($(MANAGED),True)
	$(PYTHON) -m venv --system-site-packages .venv
	@echo "Installing into .venv: run '. .venv/bin/activate' to use crosskern afterwards."
endif
	$(PY) -m pip show --quiet torch 2>/dev/null || $(PIP) $(TORCH)
	$(PIP) "setuptools>=77" ninja numpy
	@$(PY) -c "import sys, torch; torch.__version__ >= '2.11.0a0' \
		or sys.exit(f'crosskern needs torch 2.11 or later, and this is {torch.__version__}')"
	@mkdir -p $(@D) && touch $@

# With no stamp, a failed build is tried again next time.
$(STAMPS)/built: $(STAMPS)/tools setup.py pyproject.toml $(filter csrc/%,$(CXX_FILES))
	@echo "Building the kernels, which takes a minute or two, and longer if nvcc is found."
	$(PIP) --no-build-isolation --editable ".[examples]"
	@test -e crosskern/_cpu.error || touch $@

# Apart from the environment and without their dependencies, which contradict each other.
build/libraries/installed: benchmarks/libraries.txt | $(STAMPS)/tools
	rm -rf $(@D)
	$(PIP) --no-deps --no-build-isolation --target $(@D) --requirement $<
	@touch $@

$(STAMPS)/extra-%: $(STAMPS)/tools pyproject.toml
	$(PIP) $$($(PY) -c "import tomllib; \
		print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['$*'])")
	@touch $@
