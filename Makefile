PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
DEMO_READY := $(VENV)/.demo-ready
INSTALL := $(BIN)/python -m pip install --quiet --no-compile

# The versions that CI runs; setup.py states the wider ranges that users may install.
TORCH ?= torch==2.14.1 torchvision==0.29.1
DEMO_PINS := torch-geometric==2.8.1 e3nn==0.6.0 sevenn==0.13.0
PINS := $(DEMO_PINS) transformers==5.27.1 chgnet==0.4.2 ruff==0.17.8 mypy==2.5.0
GRAPHS ?= 200

.PHONY: demo test test-all pytest expected lint bench audit ptx card-pack rehearse fuzz opinfo notebooks test-oldest test-newest test-versions

# PyTorch's profiler, which counts the memory, would log a warning among the results.
demo: $(DEMO_READY)
	TORCH_CPP_LOG_LEVEL=ERROR $(BIN)/python benchmarks/demo.py $(ARGS)

test: lint pytest

test-all: lint
	$(MAKE) pytest ARGS='--slow $(ARGS)'

# A worker's idle threads must not spin on the other worker's core.
pytest: $(READY)
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --durations=10 $(ARGS)

# Rewrites the text that tests compare with, such as the IR before and after each pass.
expected: $(READY)
	$(BIN)/pytest --rewrite $(ARGS)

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
	$(BIN)/python tests/fuzz.py --graphs 1000 --boundary
	$(BIN)/python tests/fuzz.py --graphs 100 --boundary --target triton
	$(BIN)/python tests/fuzz.py --graphs 1000 --aliases
	$(BIN)/python tests/fuzz.py --graphs 1000 --products
	$(BIN)/python tests/fuzz.py --graphs 100 --products --target triton
	$(BIN)/python tests/fuzz_convolutions.py 0 200
	$(BIN)/python tests/fuzz_convolutions.py 200 50 --dynamic
	$(BIN)/python tests/fuzz.py --graphs 300 --sanitize
	$(BIN)/python tests/fuzz.py --graphs 100 --products --sanitize

opinfo: $(READY)
	$(BIN)/python tests/opinfo.py --generated 0.75
	$(BIN)/python tests/opinfo.py --grad
	$(BIN)/python tests/opinfo.py --grad --order 2 --dtype float64
	for mode in errors bad-dtypes strides; do $(BIN)/python tests/opinfo.py --$$mode || exit; done
	for dtype in bfloat16 float16 float64 int64 bool; do $(BIN)/python tests/opinfo.py --dtype $$dtype || exit; done
	$(BIN)/python tests/opinfo.py --target triton --dynamic --generated 0.75
	$(BIN)/python tests/opinfo.py --target triton --dynamic --grad
	$(BIN)/python tests/opinfo.py --target triton --dynamic --dtype bfloat16

notebooks: $(READY)
	$(BIN)/python notebooks/execute.py

audit: $(READY)
	tools/hollow $(BIN)/python tools/launches.py --run
	tools/hollow $(BIN)/python tools/audit.py $(ARGS)

ptx: $(READY)
	$(BIN)/python tools/on_ptx.py tools/sweep.py $(ARGS)
	$(BIN)/python tools/on_ptx.py tests/fuzz.py --target triton --graphs $(GRAPHS)

card-pack:
	$(PYTHON) tools/card_pack.py

# CARD_PYTHON may name an interpreter that has only what a GPU machine has.
rehearse: $(if $(CARD_PYTHON),card-pack,$(READY))
	tools/hollow $(or $(CARD_PYTHON),$(BIN)/python) tools/gpu_check.py $(ARGS)
	$(or $(CARD_PYTHON),$(BIN)/python) tools/on_ptx.py tools/gpu_check.py $(ARGS)

test-versions: test-oldest test-newest

test-oldest:
	$(MAKE) pytest ARGS='--slow $(ARGS)' VENV=$(VENV)/oldest TORCH='torch==2.11.0 torchvision==0.26.0 triton==3.6.0'

test-newest:
	rm -f $(VENV)/newest/.ready
	$(MAKE) pytest ARGS='--slow $(ARGS)' VENV=$(VENV)/newest TORCH='--upgrade torch torchvision'

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Only what the demo imports, in the same versions, so that the full set-up just adds to it.
$(DEMO_READY): setup.py Makefile | $(BIN)/python
	@echo "Installing PyTorch and SevenNet into $(VENV), which takes a minute or two"
	$(INSTALL) $(filter-out torchvision%,$(TORCH)) $(DEMO_PINS) --editable .
	touch $@

$(READY): setup.py Makefile | $(BIN)/python
	$(INSTALL) $(TORCH) $(PINS) --editable '.[bench,dev]'
	touch $@ $(DEMO_READY)
