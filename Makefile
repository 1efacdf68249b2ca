PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo install test test-gpu lint bench docs

demo: install
	$(BIN)/erl-train demo

install: .venv/.installed

test: .venv/.installed-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

test-gpu: .venv/.installed-dev
	$(BIN)/python -m pytest tests/gpu $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-bench
	$(BIN)/python benchmarks/speed.py $(ARGS)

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
