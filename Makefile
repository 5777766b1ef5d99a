# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-oldest lint bench

demo: $(VENV)/.has-plot
	$(BIN)/python -m rulebound

# Idle threads must sleep, or the two processes spin on each other's cores.
test: $(VENV)/.has-test
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n 2 --dist loadgroup

# The least versions that pyproject.toml allows, laid over the usual ones. Torch's comes only with gigabytes of CUDA.
test-oldest: $(VENV)/.has-test $(VENV)/oldest/.installed
	PYTHONPATH=$(VENV)/oldest NUMBA_CACHE_DIR=$(VENV)/oldest/kernels $(BIN)/python -m pytest -n 2 tests/test_each_part.py

$(VENV)/oldest/.installed: pyproject.toml | $(BIN)/python
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --target $(@D) \
		$$($(BIN)/python scripts/oldest_requirements.py | grep -v '^torch==')
	touch $@

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/all.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
