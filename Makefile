PYTHON ?= python3
PARAMS ?= quickstart
RUNS ?= outputs/distilgpt2 outputs/quickstart outputs/smollm2-1.7b-instruct
BIN := .venv/bin
READY := .venv/installed

.PHONY: run test lab lint bench publish reference

run: $(READY)
	$(BIN)/unlearn run $(PARAMS)

test: $(READY)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lab: $(READY)
	$(BIN)/jupyter lab

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(READY)
	$(BIN)/python benchmarks/speed.py

publish: $(READY)
	$(BIN)/python scripts/reference.py publish $(RUNS)

reference: $(READY)
	$(BIN)/python scripts/reference.py redraw

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) scripts/check_platform.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
