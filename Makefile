PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test lint bench install

demo: install
	$(BIN)/hitfast demo

test: install
	$(BIN)/python -m pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python -m pytest bench -q --benchmark-max-time=0.05 --benchmark-min-rounds=3 --benchmark-quiet

install: $(INSTALLED)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Runs again, and so rebuilds the extension, whenever a dependency or a native source changes.
$(INSTALLED): pyproject.toml setup.py $(wildcard kernels/* csrc/*) | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@
