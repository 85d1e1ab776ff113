PYTHON ?= python3
BIN := .venv/bin
PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadfile
KERNEL_TESTS := kernels emissions transitions backends inference online/test_streaming.py \
	fitting/test_fitting.py fitting/test_labels.py data/test_time_grids.py \
	integration/test_hard_cases.py integration/test_invariances.py

.PHONY: demo test test-portable lint api bench clean

demo: .venv/base
	mkdir -p demo
	$(BIN)/kakure fit examples/nile.csv --states 2 --column volume --family gaussian -o demo/nile.json
	$(BIN)/kakure decode demo/nile.json examples/nile.csv -o demo/states.csv
	@echo "The rows of demo/states.csv (year, volume, state, probability) where a regime begins:"
	@$(BIN)/python -c "from itertools import groupby; rows = open('demo/states.csv').read().split()[1:]; \
	[print(next(run)) for _, run in groupby(rows, lambda row: row.split(',')[2])]"

test: .venv/test
	$(BIN)/pytest -q $(PARALLEL)

# The kernels and the fits for a processor with 8 lanes, and with every index checked.
test-portable: .venv/test
	NUMBA_CPU_NAME=generic NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=.venv/checked-kernels \
	$(BIN)/pytest -q $(PARALLEL) $(KERNEL_TESTS:%=tests/%)

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The reference, from the docstrings. It covers the estimators, so it needs scikit-learn.
api: .venv/test
	$(BIN)/python docs/make_api.py

bench: .venv/dynamax
	$(BIN)/python benchmarks/speed.py $(ARGS)

clean:
	rm -rf .venv demo

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/test .venv/lint .venv/bench: .venv/base
	$(BIN)/pip install --quiet --editable ".[$(@F)]"
	touch $@

# Its dependency dm-tree has no build for Python 3.15, and its inference module does not need it.
.venv/dynamax: .venv/bench
	$(BIN)/pip install --quiet --no-deps "dynamax>=1.0.3"
	touch $@
