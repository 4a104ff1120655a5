# Each target makes the environment that it needs. ARGS goes to train.py or pytest: make demo ARGS="--lora_rank 8"
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint packaging/constraints.txt

.PHONY: demo test test-all lint

demo: $(VENV)/has-base
	$(BIN)/python train.py $(ARGS)

test: $(VENV)/has-test
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

test-all: $(VENV)/has-triton
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal -m "" $(ARGS)

lint: $(VENV)/has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(VENV)/has-base: pyproject.toml packaging/constraints.txt packaging/__main__.py
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable .
	touch $@

$(VENV)/has-test: $(VENV)/has-base
	$(INSTALL) --editable ".[test]"
	touch $@

# It builds a GPU's kernels without a GPU.
$(VENV)/has-triton: $(VENV)/has-test
	$(INSTALL) 'triton; sys_platform == "linux"'
	touch $@
