# Each target builds .venv first, with nothing but Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-all lint

demo: $(VENV)/.product
	$(BIN)/jaxsocial demo

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/.dev
	$(PYTEST) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.dev: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --editable ".[dev]"
	touch $@
