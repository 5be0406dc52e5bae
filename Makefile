# Each target builds .venv first, with nothing but Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.product
	$(BIN)/jaxsocial demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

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
