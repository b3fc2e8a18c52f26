PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test lint docs bench fuzz soak atheris mutation

demo: .venv/.core
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/pytest -q $(WORKERS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

docs: .venv/.docs
	$(BIN)/mkdocs build

bench: .venv/.dev .venv/.peers .venv/.gateways
	PYTHONPATH=.venv/peers $(BIN)/python -m benchmarks

fuzz: .venv/.dev
	HYPOTHESIS_PROFILE=deep $(BIN)/pytest -q $(WORKERS) fuzz

soak: .venv/.dev
	$(BIN)/python -m tests.soak

atheris: .venv/.dev
	$(BIN)/pip install -q atheris
	$(BIN)/python -m fuzz.atheris_target -max_total_time=1200

mutation: .venv/.dev
	$(BIN)/pip install -q mutmut
	$(BIN)/python -m fuzz.mutation --jobs 2

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --disable-pip-version-check -e '.[httpx,numpy]'
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --disable-pip-version-check -e '.[dev]'
# Only for its chat templates, which the tests read. It is never imported.
	$(BIN)/pip install -q --disable-pip-version-check --no-deps trl==1.20.0
	touch $@

.venv/.docs: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --disable-pip-version-check -e '.[docs]'
	touch $@

# Kept apart, as litellm pins versions of packages that the tests use.
.venv/.peers: | $(BIN)/pip
	$(BIN)/pip install -q --disable-pip-version-check --target .venv/peers litellm
	touch $@

# The gateways that ours is measured beside. Each is a server, with an environment of its own.
.venv/.gateways: | $(BIN)/pip
	$(PYTHON) -m venv .venv/gateways/rllm
	.venv/gateways/rllm/bin/pip install -q --disable-pip-version-check rllm-model-gateway
	$(PYTHON) -m venv .venv/gateways/litellm
	.venv/gateways/litellm/bin/pip install -q --disable-pip-version-check 'litellm[proxy]>=1.100'
	touch $@
