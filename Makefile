PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The version that the torch-npu tests are built on. An Ascend host keeps its own torch: see the README.
TORCH ?= torch==2.13.0
PEER := aiconfigurator-core==0.12.0; python_version >= '3.11' and python_version < '3.14'
KUNPENG := .cache/kunpeng

.PHONY: quickstart test lint wheel-check aarch64-check no-avx2-check models

quickstart: $(VENV)/.runtime
	$(BIN)/opperf-ml train --op gemm
	@echo; echo "To put opperf-ml on your PATH first: . $(BIN)/activate"

test: $(VENV)/.development
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel-check: $(VENV)/.development
	bash scripts/check_wheel.sh $(BIN)/python

aarch64-check: $(VENV)/.runtime $(KUNPENG)/python
	$(BIN)/python -m scripts.check_host aarch64 --python $(KUNPENG)/python

no-avx2-check: $(VENV)/.runtime
	$(BIN)/python -m scripts.check_host no-avx2

models: $(VENV)/.runtime
	$(BIN)/python experiments/build_models.py

$(VENV)/.runtime: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable ".[train,measure]"
	touch $@

$(VENV)/.development: $(VENV)/.runtime scripts/fetch_torch_npu.py scripts/fetch_vllm.py
	$(BIN)/python -m pip install --quiet --editable ".[all,dev]" "$(PEER)"
	$(BIN)/python scripts/fetch_torch_npu.py
	$(BIN)/python scripts/fetch_vllm.py
	touch $@

$(KUNPENG)/python: $(VENV)/.runtime scripts/install_aarch64.sh
	bash scripts/install_aarch64.sh $(KUNPENG) $(BIN)/python
