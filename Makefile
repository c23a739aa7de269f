# The tests need Python 3.14, as the GAN's accountant has no 3.15 build. The demo runs on either.
PYTHON ?= $(shell python3.14 -c '' 2>/dev/null && echo python3.14 || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --prefer-binary --constraint constraints.txt --editable

.PHONY: demo test

demo: $(VENV)/core
	$(BIN)/incrowd simulate customers --people 20000 --seed 1 --out demo/customers.csv --force
	INCROWD_LEDGER=demo/ledger.sqlite $(BIN)/incrowd share demo/customers.csv \
		--epsilon 1 --target churn --out demo/release --force

test: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --dist loadgroup

$(VENV)/core: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear $(VENV)
	$(INSTALL) .
	touch $@

$(VENV)/dev: $(VENV)/core
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info[:2] != (3, 14) and "The tests need Python 3.14. Delete $(VENV), and run make test PYTHON=path/to/python3.14")'
	$(INSTALL) ".[dev,database,statistical,gan,tune,spark]"
	touch $@
