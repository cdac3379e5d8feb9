PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt

.PHONY: demo test lint install fresh gpu

demo: install
	$(BIN)/python examples/demo.py
	$(BIN)/python serve_bench.py --budgets 128,1000 --rows 50 --laps 0

test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# As a user installs it: outside the checkout, with the newest version of all but torch.
fresh:
	.ci/fresh

# Options go in ARGS, as in `make gpu ARGS="--stream noaa.csv"`.
gpu: .venv/dev
	$(BIN)/python benchmarks/gpu.py $(ARGS)

install: .venv/installed

# torch goes first, so that nothing else picks its version.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable .
	touch $@

.venv/dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	touch $@
