PYTHON ?= python3
BIN := .venv/bin

.PHONY: compare test test-slow lint docs pictures bench suite

compare: .venv/installed
	$(BIN)/torchreg compare $(ARGS)

test: .venv/installed
	$(BIN)/pytest -n 2 -m "not slow" $(ARGS)

test-slow: .venv/installed
	$(BIN)/pytest -n 2 -m slow $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed
	$(BIN)/python docs/reference.py

pictures: .venv/installed
	$(BIN)/pip install --quiet --editable ".[pictures]"
	$(BIN)/python docs/pictures.py $(ARGS)

bench: .venv/bench-installed
	$(BIN)/python -m benchmarks $(ARGS)

suite: .venv/bench-installed
	$(BIN)/python -m benchmarks.suite $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

.venv/bench-installed: .venv/installed
	$(BIN)/pip install --quiet --editable ".[bench]"
	touch $@
