PYTHON ?= $(shell command -v python3.11 || echo python3)
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint requirements.lock

# Tests start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-engine test-sglang test-triton test-deploy lab chaos fuzz soak bench lock

demo: .venv/.product
	$(BIN)/laggard demo $(ARGS)

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-engine: .venv/.dev .venv-engine/.ready
	$(BIN)/pytest -m engine tests/engine tests/engines tests/proxy $(ARGS)

test-sglang: .venv/.dev .venv-sglang/.ready
	$(BIN)/python -m lab.isolated $(BIN)/pytest -m sglang tests/engine $(ARGS)

lab: .venv/.dev .venv-engine/.ready .venv-sglang/.ready
	$(BIN)/python -m lab $(ARGS)

test-triton: .venv/.dev .venv-triton/.ready
	$(BIN)/pytest -m engine tests/triton $(ARGS)

test-deploy: .venv/.dev .venv-engine/.ready
	$(BIN)/pytest -m 'not engine' tests/deploy $(ARGS)

chaos: .venv/.dev
	$(BIN)/python -m lab.chaos $(ARGS)

fuzz: .venv/.dev
	$(PIP) atheris==3.0.0
	$(BIN)/python -m tests.fuzz $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

bench: .venv/.dev .venv-engine/.ready
	$(BIN)/python -m benchmarks $(ARGS)

lock: .venv/.dev
	$(BIN)/uv pip compile --quiet --all-extras --group dev --python-version 3.11 --no-header --no-annotate \
		pyproject.toml --output-file requirements.lock

.venv/.product: pyproject.toml requirements.lock
	@echo "Installing into .venv (about 1.5 GB, a minute or two)"
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[all]'
	@touch $@

.venv/.dev: .venv/.product
	$(PIP) --requirement requirements.lock
	@touch $@

.venv-engine/.ready: tests/engine/install.sh
	PYTHON=$(PYTHON) bash tests/engine/install.sh .venv-engine
	@touch $@

.venv-sglang/.ready: tests/engine/install_sglang.sh tests/engine/sglang-requirements.txt tests/engine/sglang_on_cpu.py
	PYTHON=$(PYTHON) bash tests/engine/install_sglang.sh .venv-sglang
	@touch $@

.venv-triton/.ready: tests/triton/install.sh
	PYTHON=$(PYTHON) bash tests/triton/install.sh .venv-triton
	@touch $@
