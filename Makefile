PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?
BIN := .venv/bin
export PROMPT

.PHONY: chat test lint test-gpu

chat: .venv/installed
	$(BIN)/headrace chat $(MODEL) --prompt "$$PROMPT"

test: .venv/installed
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Installs nothing, so that it runs on an offline host with that host's PyTorch and Triton.
test-gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'PyTorch sees no GPU'"
	$(PYTHON) -m pytest -q tests/gpu tests/kernels

# PyTorch goes first: its CUDA build brings the Triton that it needs, and a CPU build gets the
# oldest Triton that Headrace supports.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip show -q triton 2>/dev/null || $(BIN)/pip install -q "triton==3.6.0; sys_platform == 'linux'"
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
