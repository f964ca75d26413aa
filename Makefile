# Each target installs what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin
KERNEL_SOURCES := hatch_build.py $(shell find src/seqx/kernels src/seqx/ops -name '*.py' -o -name '*.[ch]')

export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test lint test-edge test-gpu bench

.venv/installed: pyproject.toml $(KERNEL_SOURCES)
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: .venv/installed
	$(BIN)/seqx demo

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal --quiet

test-edge: .venv/installed
	$(BIN)/python tests/edge_tools.py
	ONNXRUNTIME_PREFIX=$(CURDIR)/.venv-edge/onnxruntime_cpp $(BIN)/pytest -m edge --quiet

# Installs nothing, because a GPU machine often has its own torch and no network.
test-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu

# llama.cpp is built from source, for this CPU. mobius and onnxruntime-genai are peers if they install.
# The latter would bring a second ONNX Runtime, which overwrites the first.
.venv/peers: .venv/installed
	$(BIN)/pip install --quiet --no-binary llama-cpp-python --editable '.[bench]'
	-$(BIN)/pip install --quiet mobius-onnx
	-$(BIN)/pip install --quiet --no-deps onnxruntime-genai
	touch $@

# A missed target does not stop the others. To run one alone: make bench-peers OPTIONS='--models smollm2 lfm2'
bench:
	$(MAKE) --keep-going $(addprefix bench-,peers softmax_op matrix_op batches loops fourier_op)

bench-%: .venv/peers
	$(BIN)/python benchmarks/$*.py $(OPTIONS)
