PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench fuzz atheris mutation

demo: .venv/.core
	$(BIN)/streamtap replay examples/streams/exact.sse examples/streams/lost-tokens.sse

test: .venv/.dev
	$(BIN)/pytest -q

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

bench: .venv/.dev .venv/.peers
	PYTHONPATH=.venv/peers $(BIN)/python -m benchmarks

fuzz: .venv/.dev
	HYPOTHESIS_PROFILE=deep $(BIN)/pytest -q fuzz

atheris: .venv/.dev
	$(BIN)/pip install -q atheris
	$(BIN)/python -m fuzz.atheris_target -max_total_time=1200

mutation: .venv/.dev
	$(BIN)/pip install -q mutmut
	$(BIN)/python -m fuzz.mutation --jobs 2

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --disable-pip-version-check -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --disable-pip-version-check -e '.[dev]'
# Only for its chat templates, which the tests read. It is never imported.
	$(BIN)/pip install -q --disable-pip-version-check --no-deps trl==1.20.0
	touch $@

# Kept apart, as litellm pins versions of packages that the tests use.
.venv/.peers: | $(BIN)/pip
	$(BIN)/pip install -q --disable-pip-version-check --target .venv/peers litellm
	touch $@
