PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
# More arguments for pytest, such as ARGS=--tensors=model.safetensors
ARGS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
OLDEST_TRITON := $(VENV)/triton-3.6.0
FLOORS := $(VENV)/floors

.PHONY: conformance emulated test test-long test-oldest-triton test-floors test-arithmetic lint faults mutants bench bench-checkpoints gpu-check setup

conformance: setup
	$(BIN)/python -m pytest conformance/ -q $(ARGS)

# A part of the suite on the compiled kernels. `make report` runs all of it, for three targets.
emulated: setup
	$(BIN)/fpsim check triton --emulate=sm_90 --recipe=nvfp4:torchao --format=e4m3fn --dtype=bfloat16 --max-elements=1 \
		--case=encode --case=decode --case=quantize --case=dequantize $(ARGS)

test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist loadfile -m "not slow and not long" $(ARGS)

test-long: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist loadfile -m "long and not slow" $(ARGS)

test-oldest-triton: setup $(OLDEST_TRITON)/.installed
	PYTHONPATH=$(abspath $(OLDEST_TRITON)) $(BIN)/python -m pytest tests/gpu -q -n auto --dist loadfile $(ARGS)

# The plugins that are turned off belong to newer versions, which the floors hide.
test-floors: setup $(FLOORS)/.installed
	PYTHONPATH=$(abspath $(FLOORS)) PYTEST_ADDOPTS="-p no:benchmark -p no:huggingface_hub" $(BIN)/python -m pytest -q tests/suite/test_floors.py $(ARGS)

# Every pair of operands of each 8-bit format, against MPFR.
test-arithmetic: setup
	$(BIN)/python -m pytest -q -n auto -m slow tests/simulator/test_arithmetic.py $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: setup
	$(BIN)/fpsim faults --each > reports/faults.txt.tmp && mv reports/faults.txt.tmp reports/faults.txt
	tail -n 24 reports/faults.txt

# For a quick sample: ARGS="--seed 7 --count 20 --report .cache/sample"
mutants: setup
	$(BIN)/python -m mutants $(ARGS)

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.compiled
	$(BIN)/python -m pytest benchmarks -q --benchmark-quiet --bench-report=reports $(ARGS)

# Needs 16 GB of disk. For a quick look: ARGS="--size 1 --rounds 1"
bench-checkpoints: setup
	$(INSTALL) "$(TORCH)" --requirement tests/training/requirements.txt
	$(INSTALL) --no-deps --requirement benchmarks/requirements.txt
	$(BIN)/python -m benchmarks.checkpoints $(or $(ARGS),--report reports)

# For a GPU host whose Python already has the dependencies: nothing is installed.
gpu-check:
	$(PYTHON) scripts/gpu_check.py reports/gpu $(ARGS)

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "$(TORCH)" --editable ".[gpu,dev]"
	touch $@

$(VENV)/.bench: $(VENV)/.installed
	$(INSTALL) "$(TORCH)" --editable ".[bench]"
	$(INSTALL) --no-deps mmaemu==0.1.0
	touch $@

$(OLDEST_TRITON)/.installed: $(VENV)/.installed
	$(INSTALL) --no-deps --upgrade --target $(OLDEST_TRITON) triton==3.6.0
	touch $@

$(FLOORS)/.installed: $(VENV)/.installed
	rm -rf $(FLOORS)
	$(INSTALL) --target $(FLOORS) $$(sed -n '/^dependencies = /,/^]/s/.*"\(.*\)>=\(.*\)".*/\1==\2/p' pyproject.toml)
	touch $@

-include reports/report.mk
