PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# Nothing is compiled at install, so without a bytecode cache every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint install pins

demo: install
	$(BIN)/cutline demo

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/cycles.py

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 14))' || \
		{ echo "$(PYTHON) is not Python 3.10 to 3.14. Name one that is, as in: make demo PYTHON=python3.14" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) pip
	$(PIP_INSTALL) --build-constraint constraints.txt --no-compile --editable ".[dev]"
	touch $@

# Keeps each pin that pyproject.toml still allows. UPGRADE=av moves one to its newest release, and UPGRADE=all moves them all.
pins:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.10 --only-binary :all: \
		--quiet --no-python-downloads --no-annotate --custom-compile-command "make pins" --output-file constraints.txt \
		$(if $(filter all,$(UPGRADE)),--upgrade,$(addprefix --upgrade-package=,$(UPGRADE)))
