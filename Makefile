PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
export OMP_NUM_THREADS ?= 1

.PHONY: demo test test-slow check docs results

demo: $(INSTALLED)
	$(BIN)/python examples/npg_cartpole.py

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -n 2 -m slow

check: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/zensical build --strict --clean

results: $(INSTALLED)
	$(BIN)/pip install -q -e ".[mujoco,box2d]"
	$(BIN)/python -m benchmarks.results

# torch is pinned to the version that the tests and the figures were run with.
$(INSTALLED): pyproject.toml $(wildcard hook/*.p*)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0 -e ".[dev]"
	touch $@
