# make demo        verify an attention, a resize and a reshape
# make test        the quick tier: ruff, pyright, lit, and pytest without its slow cases
# make test-slow   the slow tier: the system tests, and the rest of the large grids
# make test-full   both tiers, with every seed and every simulated chip
# make test-gpu    every test that uses the NVIDIA or AMD card that is here
# make fuzz        give the readers 100,000 made-up inputs
#
# Each builds the virtual environment that it needs. PYTHON names the interpreter to build it with.
# docs/testing.md describes the tests.

PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
BIN := $(VENV)/bin
# Each core has a worker, so further threads of NumPy's BLAS would only spin.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal
TOGETHER := --no-print-directory --keep-going --jobs=3

.PHONY: demo test test-slow test-full test-gpu fuzz lint lit pytest-quick pytest-full bytecode clean

demo: $(VENV)/.installed
	$(BIN)/mixr verify examples/attention.mlir
	$(BIN)/mixr verify examples/resize.mlir
	$(BIN)/mixr verify examples/reshape.mlir

test: $(VENV)/.installed-test
	@$(MAKE) $(TOGETHER) lint lit pytest-quick

test-slow: bytecode
	$(PYTEST) -m slow

test-full: $(VENV)/.installed-test
	@$(MAKE) $(TOGETHER) lint lit pytest-full

test-gpu: bytecode
	$(BIN)/pytest -q -n auto --maxprocesses 8 --devices gpu

fuzz: $(VENV)/.installed-test
	cd tests && ../$(BIN)/python -m fuzz

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

lit: bytecode
	$(BIN)/lit -sv --no-progress-bar tests/filecheck

pytest-quick: bytecode
	$(PYTEST) -m "not slow"

pytest-full: bytecode
	$(PYTEST) --full

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile mixr again.
bytecode: $(VENV)/.installed-test
	@$(BIN)/python -m compileall -q mixr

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
