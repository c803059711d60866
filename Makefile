PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

# The versions that CI runs; setup.py states the wider ranges that users may install.
PINS := torch==2.14.1 torchvision==0.29.1 transformers==5.27.1 torch-geometric==2.8.1 ruff==0.17.8 mypy==2.5.0

# The oldest supported versions, and the tests that need no model library.
OLDEST ?= $(VENV)/oldest
OLDEST_PINS := torch==2.11.0 triton==3.6.0
OLDEST_TESTS := tests/test_triton_*.py tests/test_field_cases.py tests/test_cache.py tests/test_recompute.py \
	tests/test_warm_start.py tests/test_faults.py tests/test_verify.py

.PHONY: demo test lint bench audit fuzz opinfo notebooks test-oldest

demo: $(READY)
	$(BIN)/python benchmarks/demo.py

test: lint
	$(BIN)/pytest -n 2 --durations=10 $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python benchmarks/race.py $(ARGS)

fuzz: $(READY)
	$(BIN)/python tests/fuzz.py --graphs 5000
	$(BIN)/python tests/fuzz.py --graphs 1000 --target triton
	$(BIN)/python tests/fuzz.py --graphs 300 --sanitize

opinfo: $(READY)
	$(BIN)/python tests/opinfo.py --generated 0.75
	$(BIN)/python tests/opinfo.py --grad
	for dtype in bfloat16 float16 float64 int64 bool; do $(BIN)/python tests/opinfo.py --dtype $$dtype || exit; done
	$(BIN)/python tests/opinfo.py --target triton --dynamic --generated 0.75
	$(BIN)/python tests/opinfo.py --target triton --dynamic --grad
	$(BIN)/python tests/opinfo.py --target triton --dynamic --dtype bfloat16

notebooks: $(READY)
	$(BIN)/python notebooks/execute.py

audit: $(READY)
	$(BIN)/python benchmarks/launches.py --run
	$(BIN)/python benchmarks/audit.py $(ARGS)

test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/pytest -n 2 $(OLDEST_TESTS) $(ARGS)

$(OLDEST)/.ready: setup.py Makefile
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet $(OLDEST_PINS) expecttest hypothesis pytest pytest-xdist --editable .
	touch $@

$(READY): setup.py Makefile
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(PINS) --editable '.[bench,dev]'
	touch $@
