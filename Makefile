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

.PHONY: demo install test-tools test test-full test-sanitized lint format bench sweep scaling paper gpu-check

demo: install
	$(PY) -m crosskern

install: $(STAMPS)/built

test-tools: install $(STAMPS)/extra-test build/libraries/installed

test: test-tools
	$(PY) -m pytest $(ARGS)

test-full: test-tools
	$(PY) -m pytest --slow
	$(MAKE) test-sanitized

# Linux and GCC. Python is not built with the sanitizer, so its runtime has to be preloaded.
test-sanitized: test-tools
	CROSSKERN_CUDA=0 CROSSKERN_SANITIZE=address,undefined $(PY) setup.py --quiet build \
		--build-base build/sanitized --build-lib build/sanitized/lib
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_fill_byte=255:max_malloc_fill_size=1073741824 \
		$(PY) -P -m pytest --capture=sys -o pythonpath=build/sanitized/lib --import-mode=append -k cpp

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
	@echo "Building the kernels, which takes a minute, or two if nvcc is found."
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
