PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

# The versions that CI runs; setup.py states the wider ranges that users may install.
PINS := torch==2.14.1 torchvision==0.29.1 transformers==5.27.1 torch-geometric==2.8.1 ruff==0.17.8 mypy==2.5.0

.PHONY: demo test lint bench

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

$(READY): setup.py Makefile
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(PINS) --editable '.[bench,dev]'
	touch $@
