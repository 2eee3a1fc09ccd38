PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEXT := .venv-next

.PHONY: demo test lint docs bench fuzz test-next

# What other packages warn of is shown only if the demo fails.
demo: $(VENV)/.ready
	@$(BIN)/python examples/classify.py 2> $(VENV)/demo.log || { cat $(VENV)/demo.log >&2; false; }

test: $(VENV)/.ready
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.ready
	$(BIN)/python -m xnnlower.backend.operators.table > docs/operators.md

bench: $(VENV)/.ready
	$(BIN)/pip install -q -c constraints.txt -e '.[benchmarks]'
	$(BIN)/python -m benchmarks.compare
	$(BIN)/python -m benchmarks.scaling

fuzz: $(VENV)/.ready
	$(BIN)/python -m tests.differential.campaign --graphs 5000
	$(BIN)/python -m tests.runtime.fuzz --count 20000
	$(BIN)/python -m pytest -q tests/differential/test_opinfo.py --all-samples

# The tests on the newest supported ExecuTorch, in an environment of its own.
test-next: $(NEXT)/.ready
	$(NEXT)/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

$(VENV)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e '.[examples,test,lint]'
	touch $@

$(NEXT)/.ready: pyproject.toml
	$(PYTHON) -m venv $(NEXT)
	$(NEXT)/bin/pip install -q 'executorch==1.6.0' 'torch==2.15.*' -e '.[test]'
	touch $@
