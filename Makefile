# make demo        verify an attention, a resize and a reshape
# make test        lint, type-check, and run lit and pytest, with a sample of the seeded tests
# make test-full   the same with every seed, and every simulated chip
# make test-gpu    run the end-to-end tests on the NVIDIA or AMD card that is here
# make fuzz        give the readers 100,000 made-up inputs
#
# Each builds the virtual environment that it needs. PYTHON names the interpreter to build it with.

PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
BIN := $(VENV)/bin

.PHONY: demo test test-full test-gpu fuzz lint lit clean

demo: $(VENV)/.installed
	$(BIN)/mixr verify examples/attention.mlir
	$(BIN)/mixr verify examples/resize.mlir
	$(BIN)/mixr verify examples/reshape.mlir

test: lint lit
	$(BIN)/pytest -q -n auto

test-full: lint lit
	$(BIN)/pytest -q -n auto --full

test-gpu: $(VENV)/.installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --devices gpu tests/e2e

fuzz: $(VENV)/.installed-test
	cd tests && ../$(BIN)/python -m fuzz

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

lit: $(VENV)/.installed-test
	$(BIN)/lit -sv tests/filecheck

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	  echo "mixr needs Python 3.11 or later, but '$(PYTHON) --version' says: $$($(PYTHON) --version 2>&1)"; \
	  echo "Name another, as in: make $(or $(MAKECMDGOALS),demo) PYTHON=python3.12"; exit 1; } >&2
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -e .
	@touch $@

$(VENV)/.installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -e '.[test]'
	@touch $@ $(VENV)/.installed
