PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
export PATH := $(BIN):$(PATH)

# The Triton that each CUDA build of torch requires. The CPU build takes the newest.
TRITON_OF_2.13.0 := 3.7.1
TORCH := $(shell sed -n 's/^torch==//p' constraints.txt)
CUDA_TRITON := $(TRITON_OF_$(TORCH))

# A test often waits, or keeps one core busy, so two files run at once. 0 runs one test at a time.
WORKERS ?= 2
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile

.PHONY: demo test test-slow test-cuda-triton lint

demo: .venv/.runtime
	$(BIN)/yafsdp train demo

test: .venv/.dev
	$(PYTEST) -m "not slow and not alone"

test-slow: .venv/.dev build/torchtitan/.installed
	$(PYTEST) -m "slow and not alone"
	$(BIN)/pytest -m alone

# Compiles the kernels with the Triton that GPU users get. It lies beside the one in .venv.
test-cuda-triton: WITH_IT := PYTHONPATH=$(CURDIR)/build/triton-$(CUDA_TRITON)
test-cuda-triton: build/triton-$(CUDA_TRITON)/.installed
	$(WITH_IT) $(BIN)/python -c "import triton; assert triton.__version__ == '$(CUDA_TRITON)'"
	$(WITH_IT) $(BIN)/pytest tests/kernels/test_compile.py

build/triton-%/.installed: | .venv/.dev
	rm -rf $(@D)
	$(INSTALL) --no-deps --target $(@D) triton==$*
	touch $@

# It lies beside .venv, since it asks for an older datasets. Its test puts it on the path.
build/torchtitan/.installed: tests/frameworks/torchtitan.txt | .venv/.dev
	rm -rf $(@D)
	$(INSTALL) --no-deps --target $(@D) --requirement $<
	touch $@

build/triton-/.installed:
	$(error set TRITON_OF_$(TORCH) in the Makefile to what that torch's CUDA build requires)

# mypy cannot follow setuptools' package-dir mapping, so it reads a copy in the installed shape.
lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -R core build/typed/yafsdp && cp -R kernels models launch build/typed/yafsdp
	MYPYPATH=build/typed $(BIN)/mypy -p yafsdp -p tools

.venv/.runtime: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.runtime
	$(INSTALL) --editable ".[dev,compare]"
	touch $@
