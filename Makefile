PYTHON ?= python3
CUDA ?= cuda13
BIN := .venv/bin

.PHONY: demo test lint lookup wheel-check

demo: .venv/installed
	$(BIN)/python -m minifuser demo

test: .venv/installed
	$(BIN)/python -m pytest -n auto --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lookup: .venv/installed
	$(BIN)/python -m pytest benchmarks/test_heuristic_lookup.py --benchmark-columns=median,iqr,rounds

wheel-check: .venv/installed
	.ci/wheel-check $(abspath $(BIN))/python

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$(CUDA),dev]"
	touch $@
