PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-slow test-slurm test-classic test-fork gpu-check lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --prefer-binary -e '.[mm,dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/python tools/demo.py

test: $(INSTALLED)
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest --numprocesses 2 -m 'not slow'

test-slow: $(INSTALLED)
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m slow --ignore tests/slurm

test-slurm: $(INSTALLED)
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -p no:cacheprovider -rs tests/slurm

test-classic test-fork: test-%: $(INSTALLED)
	.ci/stack $*

gpu-check: $(INSTALLED)
	PYTHON=$(BIN)/python tools/gpu_check.sh

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
