PYTHON ?= python3
BIN := .venv/bin
KERNELS := $(shell find runtime/kernels -name '*.cc' -o -name '*.h')
PROJECT := pyproject.toml setup.py constraints.txt $(KERNELS)
WEIGHTS := recipes/ranker/generated/weights.safetensors
ROUTER := recipes/routed-ranker/generated/router.safetensors
TRITON := .venv/triton/installed
SANITIZED := build/sanitize/tensorsmith/runtime/kernels/_native.so
INSTALL := $(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt
# Idle threads must not spin, since the other process needs their CPU.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 tests/with-programs $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-all test-gpu test-triton bench lint sanitize programs clean

demo: .venv/demo-installed $(WEIGHTS)
	$(BIN)/compile recipes/ranker/recipe.yaml --out build/ranker
	$(BIN)/tensorsmith validate build/ranker
	$(BIN)/tensorsmith bench build/ranker

test: lint
	$(PYTEST)

test-all: lint
	$(PYTEST) --heavy

# Without a card these tests would all skip, so the first line fails.
test-gpu: .venv/dev-installed
	$(BIN)/python -c "import sys; from tensorsmith.runtime.gpu.finding import why_no_gpu; sys.exit(why_no_gpu())"
	$(BIN)/pytest -m gpu

# The ranker, a decoder and more in the real Triton server, on loopback.
test-triton: .venv/dev-installed $(TRITON) $(WEIGHTS)
	TEST_TRITON=1 tests/with-programs $(BIN)/pytest tests/serving/shipping

# Every figure in the docs, or those that ONLY names. docs/benchmarks.md describes SST2 and WIKITEXT.
bench: .venv/dev-installed $(ROUTER) $(if $(ONLY),$(if $(filter triton,$(ONLY)),$(TRITON)),$(TRITON))
	NEEDS_WRK=1 tests/with-programs $(BIN)/python -m benchmarks $(ONLY) \
		$(if $(SST2),--sst2 "$(SST2)") $(if $(WIKITEXT),--wikitext "$(WIKITEXT)")

lint: .venv/dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy -p tensorsmith -p benchmarks
	$(BIN)/mypy recipes/large-tables
	$(BIN)/mypy recipes/ranker
	$(BIN)/mypy recipes/routed-ranker
	$(BIN)/mypy recipes/smollm2-adapters
	$(BIN)/lint-imports

# The kernels' tests under AddressSanitizer and UndefinedBehaviorSanitizer, with warnings as errors.
sanitize: .venv/dev-installed $(SANITIZED)
	TENSORSMITH_KERNELS=$(SANITIZED) ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	$(BIN)/pytest --numprocesses 2 --capture=sys tests/runtime/kernels

programs: | $(BIN)/python
	tests/with-programs true

clean:
	rm -rf .venv build recipes/*/generated runtime/kernels/_native.so

$(WEIGHTS): recipes/ranker/train.py recipes/ranker/model.py | .venv/demo-installed
	$(BIN)/python recipes/ranker/train.py

$(ROUTER): $(wildcard recipes/routed-ranker/*.py) $(WEIGHTS)
	$(BIN)/python recipes/routed-ranker/train.py

.venv/demo-installed: $(PROJECT) | $(BIN)/python
	$(INSTALL) --editable '.[demo]'
	touch $@

.venv/dev-installed: $(PROJECT) | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch .venv/demo-installed $@

$(TRITON): tests/serving/shipping/install-triton | $(BIN)/python
	$< $(PIP_FLAGS)
	touch $@

$(SANITIZED): setup.py $(KERNELS) | $(BIN)/python
	TENSORSMITH_SANITIZE=1 $(BIN)/python setup.py -q build_ext -b build/sanitize -t build/sanitize/tmp

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(INSTALL) 'setuptools>=77'
