# Each target sets up what it needs. Only Python 3.11 or newer, with venv, has to be there.
PYTHON ?= python3
BIN := .venv/bin
SYNC := $(BIN)/uv sync --quiet --frozen --inexact --no-python-downloads --compile-bytecode

.PHONY: demo test test-logic test-live lint firmware

demo: .venv/.gateway
	$(BIN)/gotl demo
	$(BIN)/gotl demo link

# Tests of real processes mostly wait, so those that compute run beside them, and give way to them.
LOGIC := tests/protocol tests/models
# Some tests run make themselves, and read what it prints.
PYTEST := env -u MAKEFLAGS -u MAKELEVEL $(BIN)/pytest

test: .venv/.development .venv/.ros
	$(MAKE) --jobs=2 --keep-going --output-sync test-logic test-live

test-logic: .venv/.development
	nice $(PYTEST) $(LOGIC)

test-live: .venv/.development .venv/.ros
	$(PYTEST) $(addprefix --ignore=,$(LOGIC))

lint: .venv/.development
	$(BIN)/uv lock --quiet --check --offline
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

firmware:
	$(MAKE) -C firmware

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.gateway: pyproject.toml uv.lock | $(BIN)/uv
	$(SYNC) --no-dev
	$(BIN)/python -m compileall -q protocol daemon models
	touch $@

.venv/.development: pyproject.toml uv.lock | $(BIN)/uv
	$(SYNC) --all-extras
	$(BIN)/python -m compileall -q protocol daemon models
	touch $@

.venv/.ros: pyproject.toml uv.lock | $(BIN)/uv
	UV_PROJECT_ENVIRONMENT=.venv/ros $(SYNC) --only-group ros --python $(BIN)/python
	touch $@
