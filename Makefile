PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
export OMP_NUM_THREADS ?= 1

.PHONY: demo test test-device test-slow test-versions check docs results speed

demo: $(INSTALLED)
	$(BIN)/python examples/npg_cartpole.py

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile

test-device: $(INSTALLED)
	TEST_DEVICE=fake $(BIN)/pytest -q -n 2 -m gpu $(shell grep -rlE "both_devices|needs_gpu" tests --include="test_*.py")

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -n 2 -m slow

# Needs micromamba. conda-forge's newest torch may lack a build for the newest Python, so each has an environment.
ENVS ?= .cache/versions
VERSIONS ?= oldest newest-python newest-torch
conda.oldest := python=3.11 pytorch-cpu=2.8
conda.newest-python := python=3.14 pytorch-cpu
conda.newest-torch := pytorch-cpu=2.14
pip.oldest := $(shell sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml)
QUICK ?= tests/export tests/inputs tests/saved/test_saved.py tests/nets tests/files/test_safe.py tests/test_plots.py \
	tests/logs/test_models.py tests/contract/test_declarations.py tests/batched/test_modes.py \
	tests/zoo/test_evaluation.py tests/compare/test_code.py

# The library path keeps a wheel from loading a C++ library that is too old for conda-forge's torch.
test-versions: $(VERSIONS:%=$(ENVS)/%/.installed)
	failed=; for name in $(VERSIONS); do \
		echo "$$name:"; env=$(abspath $(ENVS))/$$name; \
		PYTHONPATH=$(CURDIR) LD_LIBRARY_PATH=$$env/lib $$env/bin/python -m pytest -q $(QUICK) || failed=1; \
	done; test -z "$$failed"

$(ENVS)/%/.installed: pyproject.toml
	test -d $(@D) || micromamba create -q -y -p $(abspath $(@D)) -c conda-forge pip $(conda.$*)
	$(@D)/bin/python -m pip install -q $(pip.$*) ".[onnx,cluster]" hypothesis onnxruntime pytest
	touch $@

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

# Every figure of docs/speed.md but the GPU's. The last two commands take wall times, and need an idle machine.
SPEED ?= time_to_solve pathwise_speed interfaces fast_path "spaces speed --seeds 1200" "batched cartpole pong" \
	"agents cost --seeds 1301" "growth batched" tabular_speed logged "imitation growth --algos NPG --seeds 1100" \
	compare_report speed "distributed --seeds 1200 1201 1202"

speed: $(INSTALLED)
	$(BIN)/pip install -q -e ".[benchmarks]"
	for command in $(SPEED); do echo "## $$command"; $(BIN)/python -m benchmarks.$$command || exit 1; done

# torch is pinned to the version that the tests and the figures were run with.
$(INSTALLED): pyproject.toml $(wildcard hook/*.p*)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0 -e ".[dev]"
	touch $@
