PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?
REPORT ?= build/gpu-report.md
BIN := .venv/bin
export PROMPT
VLLM := build/vllm/imports/installed build/vllm/0.26.0/installed build/vllm/0.36.0/installed

.PHONY: chat test test-all test-fast lint test-gpu gpu-report

chat: .venv/installed
	$(BIN)/headrace chat $(MODEL) --prompt "$$PROMPT"

# The suite is written for the CPU, so it is shown no GPU. `test-gpu` is for the card.
test test-all test-fast: export CUDA_VISIBLE_DEVICES :=

test test-all: .venv/installed $(if $(filter Linux,$(shell uname)),$(VLLM))

test:
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not exhaustive"

# Also compiles more shapes for more cards, and interprets more families. Run it after changing a Triton kernel.
test-all:
	$(BIN)/pytest -q -n 2 --dist loadfile

# Leaves out real models, servers, extra processes and Triton's interpreter.
test-fast: .venv/installed
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Installs nothing, so that it runs on an offline host with that host's PyTorch and Triton. Most of its time
# is compiling, hence the workers. The last tests take the whole card, so they run alone.
test-gpu: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'PyTorch sees no GPU'"
	$(PYTHON) -m pytest -q -n 12 tests/gpu tests/ops tests/parallel/test_sharded_kernels.py -k "not default_memory"
	$(PYTHON) -m pytest -q tests/gpu -k default_memory

# Installs nothing either. PARTS names some of the parts, which docs/gpu.md lists.
gpu-report:
	$(PYTHON) benchmarks/gpu_report.py --report "$(REPORT)" $(PARTS)

# PyTorch goes first: its CUDA build brings the Triton that it needs, and a CPU build gets the
# oldest Triton that Headrace supports.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip show -q triton 2>/dev/null || $(BIN)/pip install -q "triton==3.6.0; sys_platform == 'linux'"
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

# vLLM's official wheels, for tests/plugin. Without their dependencies they bring no CUDA build of PyTorch.
UNPACK = rm -rf $(@D) && $(BIN)/pip install -q --no-deps --no-compile --only-binary :all: --target $(@D)

build/vllm/imports/installed: tests/plugin/vllm-imports.txt | .venv/installed
	$(UNPACK) -r $<
	touch $@

build/vllm/%/installed: | .venv/installed
	$(UNPACK) vllm==$*
	find $(@D) -name '*.so' -delete
	touch $@
