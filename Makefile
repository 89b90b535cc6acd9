PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.freqdg-installed

.PHONY: setup demo test lint bench sanitize gpu-wheels gpu-check

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*/*.* csrc/*/*/*)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e ".[dev,bench,onnx]"
	touch $@

demo: setup
	$(BIN)/freqdg train --method ffdi
	$(BIN)/freqdg train --method famlp

# The tests also compile the kernels with the oldest supported Triton, which exists only for Linux.
build/oldest-triton: | $(INSTALLED)
	$(BIN)/python -m pip install -q --no-deps --no-compile --target $@ "triton==3.6.0; sys_platform == 'linux'"

test: setup build/oldest-triton
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy freqdg kernels bench setup.py

bench: setup
	$(BIN)/python -m bench

# The op tests on a copy of the package whose C++ has AddressSanitizer and UBSan.
sanitize: setup
	rm -rf build/sanitized
	FREQDG_SANITIZE=1 FREQDG_CUDA=0 $(BIN)/python -m pip install -q --no-deps --target build/sanitized .
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=build/sanitized:. $(BIN)/python -P -m pytest -q -s -o pythonpath= \
		tests/ops -k "(baseline or avx or thread_count or sanitizers) and not penalty and not gpu"

# Where there is a network: what the GPU machine lacks, as wheels for its Python. gpu-check installs them.
gpu-wheels:
	rm -rf build/wheels
	$(PYTHON) -m pip download -q --only-binary=:all: --python-version $(or $(GPU_PYTHON),3.12) --dest build/wheels \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 $(or $(PACKAGES),pydantic beautifulsoup4 tomli-w)

# Offline, with the packages that $(PYTHON) already has.
gpu-check:
	@exec $(PYTHON) -m bench.gpu_check $(STAGES) $(if $(MINUTES),--minutes $(MINUTES)) \
		$(if $(OUT),--out "$(OUT)")
