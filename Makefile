VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
INFINITY_PYTHON ?= python3.12
PINS := ops/constraints.txt
BIN := .venv/bin
PARALLEL ?= -n 3 --dist worksteal
# Tests that between them use every dependency, and what they need besides.
LOWEST_TESTS ?= tests/gateway/test_api.py tests/gateway/test_triton.py tests/producer/test_celery.py \
	tests/producer/test_text.py tests/models/test_images.py tests/models/test_precision.py tests/runs/test_data_sets.py \
	tests/runs/test_command.py tests/worker/test_fetch.py tests/ops/test_production.py
LOWEST_TOOLS := duckdb embedding-reader httpx hypothesis pandas polars pytest pytest-timeout pytest-xdist pyyaml tifffile 'tritonclient[http]'
# Workers refuse to ignore a GPU, so a machine with one needs CUDA's libraries.
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -q ^GPU && echo ,gpu)
export ORT_DISABLE_TELEMETRY := 1
export DO_NOT_TRACK := 1

# $(call environment,FOLDER,ARGUMENTS) makes a virtual environment, with uv if it is there and pip otherwise.
ifneq ($(shell command -v uv),)
environment = uv venv --quiet --allow-existing --python $(VERSION) $(1) && uv pip install --quiet --compile-bytecode --python $(1) $(2)
else
environment = $(PYTHON) -m venv $(1) && $(1)/bin/python -m pip install --quiet $(2)
endif

.PHONY: demo test test-slow test-export test-lowest test-containers lint chaos bench pins

.venv/.ready: pyproject.toml $(PINS)
	@echo "Setting up .venv, once."
	$(call environment,.venv,-c $(PINS) -e '.[dev$(GPU)]')
	@$(BIN)/python -m compileall -q producer/inferq producer/inferq_gateway models/inferq_models worker ops/inferq_ops
	@touch $@

# By uv, since torch brings 3 GB of CUDA's libraries.
.venv-export/.ready: pyproject.toml $(PINS) | .venv/.ready
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-export
	$(BIN)/uv pip install --quiet --python .venv-export -c $(PINS) -e '.[dev,export]'
	@touch $@

# Each direct dependency at the lowest version that pyproject.toml allows.
.venv-lowest/.ready: pyproject.toml | .venv/.ready
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip compile --quiet --python .venv-lowest --resolution lowest-direct --extra openvino \
		--output-file .venv-lowest/constraints.txt pyproject.toml
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv-lowest -c .venv-lowest/constraints.txt \
		-e '.[openvino$(GPU)]' $(LOWEST_TOOLS)
	@touch $@

.venv-peers/.ready: ops/bench/peers.txt ops/bench/peers-gpu.txt
	$(call environment,.venv-peers,-r ops/bench/peers.txt)
	$(if $(GPU),$(call environment,.venv-peers,-r ops/bench/peers-gpu.txt))
	@touch $@

# Infinity needs an older Python, and older libraries, than the other peers do.
.venv-infinity/.ready: ops/bench/peers-infinity.txt
	$(INFINITY_PYTHON) -m venv .venv-infinity
	.venv-infinity/bin/python -m pip install --quiet -r $<
	@touch $@

demo: .venv/.ready
	@$(BIN)/python ops/demo.py demo

test: .venv/.ready
	$(BIN)/pytest $(PARALLEL) -m 'not export and not containers and not slow' $(ARGS)

test-slow: .venv/.ready
	$(BIN)/pytest $(PARALLEL) -m 'not export and slow' $(ARGS)

test-export: .venv-export/.ready
	.venv-export/bin/pytest -m export tests/models tests/pipelines $(ARGS)

test-lowest: .venv-lowest/.ready
	.venv-lowest/bin/pytest $(PARALLEL) -m 'not export and not slow' $(LOWEST_TESTS) $(ARGS)

test-containers: .venv/.ready
	$(BIN)/pytest -s --timeout 3600 -m containers tests/containers $(ARGS)

lint: .venv/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: .venv/.ready
	$(BIN)/pytest -s --timeout 3600 tests/faults/test_chaos.py --chaos-jobs 100000 --chaos-rows 100000 --chaos-faults 64 $(ARGS)

bench: .venv/.ready .venv-peers/.ready .venv-infinity/.ready
	@test -n "$(PHOTOS)" || { echo "Name a folder of JPEG photos: make bench PHOTOS=folder"; exit 2; }
	$(BIN)/python ops/bench/run.py --photos "$(PHOTOS)" --peers .venv-peers/bin/python \
		--infinity .venv-infinity/bin/python $(ARGS)

pins:
	uv pip compile --quiet --universal --upgrade --python-version $(VERSION) --all-extras --no-annotate --no-header \
		--output-file $(PINS) pyproject.toml

# The passwords for docker-compose.yml. An existing file is never replaced.
.env:
	@umask 077; for name in REDIS_PASSWORD MINIO_PASSWORD INFERQ_TOKEN INFERQ_FLOWER_PASSWORD; do \
		echo "$$name=$$($(PYTHON) -c 'import secrets; print(secrets.token_hex(20))')"; done > $@
	@echo "Wrote $@ with new passwords."
