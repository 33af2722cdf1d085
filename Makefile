PYTHON ?= python3
BIN := .venv/bin

.PHONY: run unit test test-gpu lint

run: .venv/.installed
	$(BIN)/python launch.py

# Logic alone, in under half a minute.
unit: .venv/.installed-dev
	$(BIN)/pytest -n 2 tests/unit

# As root on Debian or Ubuntu, this also installs Slurm and Chromium. Elsewhere the tests that need them skip.
# Most tests wait on a cluster, so there are more test processes than cores.
test: .venv/.installed-dev
	$(BIN)/python tests/lab.py install chromium
	$(BIN)/pytest -n 5 --dist worksteal

# On a machine with at least one GPU.
test-gpu: .venv/.installed-dev
	$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch finds no GPU")'
	$(BIN)/pytest -k cuda tests/unit tests/local
	$(BIN)/python benchmarks/checkpoints.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.installed
