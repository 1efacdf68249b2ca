PYTHON ?= python3
BIN := .venv/bin
# On a node with no network, scripts/gather-wheels.sh has left .whl/, and the GPU targets build on PYTHON's own packages.
GPU_VENV := $(if $(wildcard .whl/*.whl),.venv-offline,.venv)

.PHONY: demo install test test-gpu lint bench bench-gpu docs

demo: install
	$(BIN)/erl-train demo

install: .venv/.installed

test: .venv/.installed-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

test-gpu: $(GPU_VENV)/.ready-for-gpu
	ERL_GPU_TESTS=1 $(if $(REHEARSE),tests/gpu/stand_in/run.sh) $(GPU_VENV)/bin/python -m pytest tests/gpu $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks speed $(ARGS)

bench-gpu: $(GPU_VENV)/.ready-for-gpu
	$(GPU_VENV)/bin/python -m benchmarks gpu $(ARGS)

docs: install
	$(BIN)/python scripts/configuration_docs.py > docs/configuration.md
	$(BIN)/python scripts/models_docs.py > docs/models.md

.venv/.torch:
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	scripts/install-torch.sh $(BIN)/python
	touch $@

.venv/.installed: .venv/.torch setup.cfg
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-%: .venv/.installed
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

# vLLM's wheel is for CUDA, so a rehearsal on a CPU does without it.
.venv/.ready-for-gpu: .venv/.installed-dev .venv/.installed-bench .venv/.installed-deepspeed
.venv/.ready-for-gpu: $(if $(shell nvidia-smi -L 2> /dev/null),.venv/.installed-vllm)
	touch $@

.venv-offline/.ready-for-gpu: $(wildcard .whl/*.whl) setup.cfg
	scripts/install-offline.sh $(PYTHON) .venv-offline
	touch $@
