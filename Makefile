# Each target sets up what it needs in .venv. Give PYTHON=... to choose the interpreter.
PYTHON ?= python3
BIN := .venv/bin
# The tests of a file may share one job, so they stay on one worker.
WORKERS ?= -n 2 --dist loadfile

.PHONY: demo test test-all lint clean

demo: .venv/.package
	$(BIN)/transpiler demo $(ARGS)

test: .venv/.development
	$(BIN)/python -m compileall -q passes transpiler
	$(BIN)/python -m pytest $(WORKERS) $(ARGS)

test-all:
	$(MAKE) test ARGS='-m "slow or not slow" $(ARGS)'

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

clean:
	rm -rf .venv build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.package: setup.cfg pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check --editable .
	touch $@

.venv/.development: setup.cfg pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check --editable ".[dev,gpt2,llama]"
	touch $@ .venv/.package
